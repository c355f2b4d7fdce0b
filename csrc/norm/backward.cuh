// Blocks sum dweight and dbias over a fixed share of the rows each, and a last kernel adds up those
// parts. There are no atomics, so the result is deterministic.
#pragma once

#include "norm/kernels.cuh"

namespace dsops::gpu {

// The one-pass kernel keeps the weights, its sums, a row and the next row in registers, so its
// blocks are smaller. There is one on each multiprocessor.
constexpr int kNormBackwardHeld = 2, kNormBackwardThreads = 512;

template <class T>
struct BackwardInputs {
  Raw<T> x, dy;
};

// Sums four values across the threads of a row, which are whole warps. Each lane carries just one
// of them for most of the way. Successive calls take turns 0 and 1, which saves a barrier.
DSOPS_DEVICE void sum_four(float (&values)[4], int turn) {
  constexpr int kWarp = vendor::kWarp;
  const int lane = threadIdx.x % kWarp;
  const auto fold = [&](float a, float b, int bit) {
    return (lane & bit ? b : a) + vendor::shuffle_xor(lane & bit ? a : b, bit);
  };
  const auto across_warp = [](float sum) {
#pragma unroll
    for (int mask = 4; mask < kWarp; mask *= 2) sum += vendor::shuffle_xor(sum, mask);
    return sum;
  };
  float sum = across_warp(fold(fold(values[0], values[1], 1), fold(values[2], values[3], 1), 2));
  if (blockDim.x > kWarp) {
    __shared__ float of_warp[2][4 * kNormBackwardThreads / kWarp];
    const int count = blockDim.x / kWarp * 4;
    float* const row = of_warp[turn] + threadIdx.y * count;
    if (lane < 4) row[threadIdx.x / kWarp * 4 + lane] = sum;
    __syncthreads();
    sum = across_warp((lane < count ? row[lane] : 0.f) +
                      (lane + kWarp < count ? row[lane + kWarp] : 0.f));
  }
#pragma unroll
  for (int n = 0; n < 4; ++n) values[n] = vendor::shuffle(sum, n);
}

// `each` is as from `hold`, and gives BackwardInputs. weight(place) gives Floats. `first` and
// `middle` are two of the row's elements.
template <class T, class Each, class Weight, class Blocks>
DSOPS_DEVICE RowTerms row_terms(const NormBackward<T>& op, Each each, Weight weight, T first,
                                T middle, int turn, Blocks&& team) {
  float guess[1] = {0.f};
  if (op.center && sizeof(T) == 2) {
    // Half precision leaves no time for a pass to find the mean, and needs none. Any element is
    // within sqrt(width) deviations of it, and the smaller of two is seldom a model's outlier.
    const float a = to_float(first), b = to_float(middle);
    guess[0] = magnitude(a) < magnitude(b) ? a : b;
  } else if (op.center) {
    each([&](auto at, const BackwardInputs<T>& in) {
      const Floats x = unpack(in.x);
      at.each([&](int j) { guess[0] += x[j]; });
    });
    reduce_sum(guess, team);
    guess[0] *= reciprocal(float(op.width));
  }
  float sums[4] = {0.f, 0.f, 0.f, 0.f};
  each([&](auto at, const BackwardInputs<T>& in) {
    const Floats x = unpack(in.x), dy = unpack(in.dy), w = weight(at);
    at.each([&](int j) {
      const float d = x[j] - guess[0], g = dy[j] * w[j];
      sums[0] += d;
      sums[1] += d * d;
      sums[2] += g;
      sums[3] += g * d;
    });
  });
  sum_four(sums, turn);
  team.combine(sums, Sum{});
  const Moments moments(op, guess[0], sums[0], sums[1]);
  return {moments, NormGradient(op, moments, sums[2], sums[3])};
}

// Adds up a chunk over the block's rows, in a fixed order. The first row's threads get the result.
DSOPS_DEVICE void add_over_rows(Floats& sum) {
  __shared__ float of_thread[kChunk][kNormBackwardThreads];
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
  __syncthreads();
  for_chunk([&](int j) { of_thread[j][thread] = sum[j]; });
  __syncthreads();
  for (int y = 1; threadIdx.y == 0 && y < blockDim.y; ++y) {
    for_chunk([&](int j) { sum[j] += of_thread[j][y * blockDim.x + threadIdx.x]; });
  }
}

// Weights take fewer registers in T, where that holds them exactly.
template <class T, bool InT>
struct HeldWeight {
  using Type = float;
};
template <class T>
struct HeldWeight<T, true> {
  using Type = T;
};

// A team takes every so-manyth row, and cuts kLoose ones as suits its first. If the teams are a
// multiple of eight, that suits all of its rows. With IsPlain it does, in every array; the
// weights are in T, with no offset; and each input's rows are evenly spaced.
template <class T, Fit F, bool IsPlain>
__global__ void __launch_bounds__(kNormBackwardThreads, 1)
    norm_backward_kernel(const NormBackward<T> op) {
  vendor::wait_for_earlier_kernels();
  vendor::let_next_kernel_start();
  using Columns = Row<F, kNormBackwardHeld, 0>;
  constexpr int kSlots = Columns::kSlots;
  typename Columns::Blocks team;
  const auto start_of = [](const Rows<T>& rows, i64 index) {
    return IsPlain ? rows.data + index * rows.strides.pitch : rows[index];
  };
  const Columns columns(op.width, start_of(op.x, team.index()));
  const i64 ahead_of_first = i64(threadIdx.y) * team.count(),
            stride = i64(team.count()) * blockDim.y;
  const auto fit = [](auto at) {
    if constexpr (IsPlain)
      return at.aligned();
    else
      return at;
  };

  // A load that is issued after those of the next row would wait for them, even if it hits L1.
  using W = typename HeldWeight<T, IsPlain>::Type;
  Raw<W> weights[kSlots];
  Raw<T> dtotal[kSlots];
  BackwardInputs<T> next[kSlots] = {};
  T samples[2] = {};
  const auto fetch = [&](i64 index) {
    if (index >= op.rows) return;
    const T *x = start_of(op.x, index), *dy = start_of(op.dy, index);
    samples[0] = x[0], samples[1] = x[op.width / 2];
    columns.each_held([&](auto at) {
      next[at.slot] = {load(x + at.column, fit(at)), load(dy + at.column, fit(at))};
    });
  };
  fetch(team.index() + ahead_of_first);
  columns.each_held([&](auto at) {
    weights[at.slot] = pack<W>(load_weight<T>(op.weight, at.column, at));
    dtotal[at.slot] = {};
  });
  const auto weight = [&](auto at) { return unpack(afresh(weights[at.slot], at)); };

  Floats dweight[kSlots] = {}, dbias[kSlots] = {};
  int turn = 0;
  for (i64 index = team.index() + ahead_of_first; index - ahead_of_first < op.rows;
       index += stride) {
    const i64 start = index * op.width;
    const auto each_place = [&](auto f) {
      if (index < op.rows) columns.each_held(f);
    };
    BackwardInputs<T> now[kSlots];
#pragma unroll
    for (int k = 0; k < kSlots; ++k) now[k] = next[k];
    const auto each = [&](auto f) { each_place([&](auto at) { f(at, now[at.slot]); }); };
    if (op.dtotal.data) {
      const T* const dtotal_row = start_of(op.dtotal, index);
      each_place([&](auto at) { dtotal[at.slot] = load(dtotal_row + at.column, fit(at)); });
    }
    const T first = samples[0], middle = samples[1];
    fetch(index + stride);
    const RowTerms terms = row_terms(op, each, weight, first, middle, turn ^= 1, team);
    each([&](auto at, const BackwardInputs<T>& in) {
      const Floats x = unpack(afresh(in.x, at)), dy = unpack(afresh(in.dy, at)), w = weight(at);
      Floats dx{};
      at.each([&](int j) {
        const float normal = terms.moments.normalize(x[j]);
        dx[j] = terms.gradient.dx(dy[j] * w[j], normal);
        dweight[at.slot][j] += dy[j] * normal;
        dbias[at.slot][j] += dy[j];
      });
      if (op.dtotal.data) {
        const Floats other = unpack(dtotal[at.slot]);
        at.each([&](int j) { dx[j] += other[j]; });
      }
      store(op.dx + start + at.column, fit(at), pack<T>(dx));
    });
  }

#pragma unroll
  for (int k = 0; k < kSlots; ++k) {
    if (blockDim.y == 1) break;
    add_over_rows(dweight[k]);
    add_over_rows(dbias[k]);
  }
  if (threadIdx.y > 0) return;
  float* const partial = op.partial + i64(team.index()) * 2 * op.width;
  columns.each_held([&](auto at) {
    store(partial + at.column, at, pack<float>(dweight[at.slot]));
    store(partial + op.width + at.column, at, pack<float>(dbias[at.slot]));
  });
}

// Other rows take two passes. The first finds their terms.
template <class T>
__global__ void __launch_bounds__(kNormBackwardThreads, 2)
    norm_terms_kernel(const NormBackward<T> op) {
  vendor::wait_for_earlier_kernels();
  using R = Row<kLoose, 0, 2>;
  const i64 index = lesser(row_index(), op.rows - 1);  // spare threads repeat the last row
  const T *x = op.x[index], *dy = op.dy[index];
  const auto each = hold(R(op.width, x), [&](auto at) {
    return BackwardInputs<T>{load(x + at.column, at.aligned()), load(dy + at.column, at)};
  });
  const auto weight = [&](auto at) { return load_weight<T>(op.weight, at.column, at); };
  const RowTerms terms = row_terms(op, each, weight, x[0], x[op.width / 2], 0, Team<false>{});
  static_assert(sizeof terms == 6 * sizeof(float));
  if (threadIdx.x == 0 && index == row_index())
    reinterpret_cast<RowTerms*>(op.terms)[index] = terms;
}

// In the second, a block takes a tile of columns through one part's rows, a warp to each row. A
// thread's columns are a warp apart, so single elements coalesce at any alignment.
constexpr int kTileColumns = vendor::kWarp * kChunk, kTileRows = 8;

template <class T>
__global__ void __launch_bounds__(vendor::kWarp* kTileRows, 3)
    norm_columns_kernel(const NormBackward<T> op) {
  vendor::wait_for_earlier_kernels();
  constexpr int kApart = vendor::kWarp;
  const i64 tiles = ceil_div(op.width, kTileColumns), part = blockIdx.x / tiles;
  const i64 column = blockIdx.x % tiles * kTileColumns + threadIdx.x;
  const Span<kPart> columns = leading<kPart>(ceil_div(op.width - column, kApart));
  Floats weight = filled(1.f), dweight = {}, dbias = {};
  columns.each(
      [&](int j) { weight[j] = load_weight<T>(op.weight, column + j * kApart, Span<kOne>{})[0]; });

  const i64 stride = op.parts * kTileRows;
  for (i64 row = part * kTileRows + threadIdx.y; row < op.rows; row += stride) {
    const auto fetch = [&](const T* p, T(&into)[kChunk]) {
      p += column;
      for_chunk([&](int j) { into[j] = columns.has(j) ? p[j * kApart] : T{}; });
    };
    T x[kChunk], dy[kChunk], dtotal[kChunk] = {};
    fetch(op.x[row], x);
    fetch(op.dy[row], dy);
    if (op.dtotal.data) fetch(op.dtotal[row], dtotal);
    const RowTerms terms = reinterpret_cast<const RowTerms*>(op.terms)[row];
    T* const dx = op.dx + row * op.width + column;
    for_chunk([&](int j) {
      const float normal = terms.moments.normalize(to_float(x[j])), g = to_float(dy[j]);
      const float sum = to_float(dtotal[j]) + terms.gradient.dx(g * weight[j], normal);
      if (columns.has(j)) store_one(dx + j * kApart, sum);
      dweight[j] += g * normal;
      dbias[j] += g;
    });
  }

  add_over_rows(dweight);
  add_over_rows(dbias);
  if (threadIdx.y > 0) return;
  float* const partial = op.partial + part * 2 * op.width + column;
  columns.each([&](int j) {
    partial[j * kApart] = dweight[j];
    partial[op.width + j * kApart] = dbias[j];
  });
}

// Adds up the parts. A block takes blockDim.x columns, and its blockDim.y threads share each.
constexpr int kPartColumns = 32, kPartThreads = 16;

template <class T>
__global__ void __launch_bounds__(kPartColumns* kPartThreads)
    norm_sums_kernel(const NormBackward<T> op) {
  vendor::wait_for_earlier_kernels();
  __shared__ float of_thread[kPartThreads][kPartColumns];
  const i64 column = i64(blockIdx.x) * kPartColumns + threadIdx.x;
  const bool exists = column < 2 * op.width;
  Floats sum = filled(0.f);
  for (i64 first = threadIdx.y; exists && first < op.parts; first += kChunk * kPartThreads) {
    for_chunk([&](int j) {
      const i64 part = first + j * kPartThreads;
      sum[j] += part < op.parts ? op.partial[part * 2 * op.width + column] : 0.f;
    });
  }
  for (int j = 1; j < kChunk; ++j) sum[0] += sum[j];
  of_thread[threadIdx.y][threadIdx.x] = sum[0];
  __syncthreads();
  if (threadIdx.y > 0 || !exists) return;
  for (int y = 1; y < kPartThreads; ++y) sum[0] += of_thread[y][threadIdx.x];
  const bool is_bias = column >= op.width;
  void* const data = is_bias ? op.dbias.data : op.dweight.data;
  const i64 index = is_bias ? column - op.width : column;
  if (!data) return;
  if (is_bias ? op.dbias.is_fp32 : op.dweight.is_fp32) {
    static_cast<float*>(data)[index] = sum[0];
  } else {
    store_one(static_cast<T*>(data) + index, sum[0]);
  }
}

}  // namespace dsops::gpu
