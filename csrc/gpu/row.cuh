// Kernels that reduce over a row hold it in registers, so they read it once.
//
// blockDim.x threads share a row, each holding K chunks, and a block takes blockDim.y rows. Up to a
// warp, blockDim.x is a power of two; above that it is whole warps. What a full block cannot hold
// is shared out in a team of blocks, or else read again on each pass, as a rule from a cache.
#pragma once

#include "gpu/chunk.cuh"
#include "gpu/team.cuh"

namespace dsops::gpu {

constexpr int kMaxThreads = 1024;

// 64 bytes of each input per thread: enough loads in flight, within 64 registers.
template <class T>
constexpr int kHeld = 64 / (kChunk * sizeof(T));

template <class Blocks = Team<false>>
DSOPS_DEVICE i64 row_index() {
  return i64(Blocks::index()) * blockDim.y + threadIdx.y;
}

// Where a chunk lies in its row.
template <Fit F>
struct Place : Span<F> {
  i64 column;
  int slot;  // which of the thread's held chunks this is, or -1
};

// A kLoose row is cut where one of its pointers is aligned. The elements before its first chunk and
// after its last go singly to the last threads, which have the least to do, and need this many
// slots for them in all.
constexpr int kLooseLanes = 2 * kChunk;

// A thread with no row takes width 0: it touches nothing but still joins the reductions.
// Chunks beyond the K held ones are fetched Batch at a time; with 0, there are none.
template <Fit F, int K, int Batch, int Singles = F == kLoose>
struct Row {
  using Blocks = Team<Singles == 1 && Batch == 0>;
  static constexpr int kSlots = K + Singles;
  static constexpr bool kOverflows = Batch > 0;
  using Chunk = Place<F>;

  i64 width;
  int head;  // the column of the first chunk

  template <class T = u8>
  DSOPS_DEVICE Row(i64 width, const T* start = nullptr)
      : width(width),
        head(F == kLoose ? int(lesser<i64>(-u64(start) % 16 / sizeof(T), width)) : 0) {}

  template <class Body>
  DSOPS_DEVICE void each_held(Body body) const {
    // No held column reaches 2^30, so these comparisons fit 32 bits.
    const int end = int(kOverflows ? lesser<i64>(width, 1 << 30) : width);
#pragma unroll
    for (int k = 0; k < K; ++k) {
      const int column = int((Blocks::rank() * K + k) * blockDim.x + threadIdx.x) * kChunk + head;
      if (column + (F == kLoose ? kChunk - 1 : 0) < end) body(Chunk{{end - column}, column, k});
    }
    if constexpr (F == kLoose) {
#pragma unroll
      for (int s = 0; s < Singles; ++s) {
        const int single = (s + 1) * blockDim.x - 1 - threadIdx.x;
        const i64 whole = (kOverflows ? width - head : end - head) & -kChunk;
        const i64 column = single + (single < head ? 0 : whole);
        const bool exists = kOverflows ? column < width : int(column) < end;
        if (exists && Blocks::rank() + 1 == Blocks::size()) body(Place<kOne>{{1}, column, K + s});
      }
    }
  }

  // Calls body(place, fetch(place)).
  template <class Fetch, class Body>
  DSOPS_DEVICE void each_beyond(Fetch fetch, Body body) const {
    if constexpr (kOverflows) {
      const int step = blockDim.x * kChunk;
      const i64 end = width - (F == kLoose ? kChunk - 1 : 0);
#pragma unroll 1
      for (i64 first = K * step + threadIdx.x * kChunk + head; first < end; first += Batch * step) {
        const int left = int(lesser<i64>(end - first, 1 << 30));
        const auto at = [&](int b) { return Chunk{{left - b * step}, first + b * step, -1}; };
        decltype(fetch(at(0))) fetched[Batch];
#pragma unroll
        for (int b = 0; b < Batch; ++b) {
          if (b * step < left) fetched[b] = fetch(at(b));
        }
#pragma unroll
        for (int b = 0; b < Batch; ++b) {
          if (b * step < left) body(at(b), fetched[b]);
        }
      }
    }
  }
};

// The three kinds of row that an op is compiled for, in the order that `launch_rows` tries them.
template <class T>
using WholeRow = Row<kWhole, kHeld<T>, 0>;
template <class T>
using LooseRow = Row<kLoose, kHeld<T>, 0>;
template <class T>
using WideRow = Row<kLoose, kHeld<T> / 2, 2>;

// For ops whose chunks must start at multiples of eight columns.
template <Fit F, int K>
using FixedRow = Row<F, K, F != kWhole>;

// Loads the row and returns `each`, where each(f) calls f(place, value) for the thread's chunks.
// fetch(place) only loads. All fetches are issued before prepare(place, fetched) makes a value of
// any, so that their latencies overlap.
template <class R, class Fetch, class Prepare>
DSOPS_DEVICE auto hold(R row, Fetch fetch, Prepare prepare) {
  using At = typename R::Chunk;
  decltype(fetch(At{})) fetched[R::kSlots];
  struct {
    decltype(prepare(At{}, fetch(At{}))) slot[R::kSlots];
  } held;
  row.each_held([&](auto at) { fetched[at.slot] = fetch(at); });
  row.each_held([&](auto at) { held.slot[at.slot] = prepare(at, fetched[at.slot]); });
  return [=](auto f) {
    row.each_held([&](auto at) { f(at, held.slot[at.slot]); });
    row.each_beyond(fetch, [&](At at, const auto& loaded) { f(at, prepare(at, loaded)); });
  };
}

template <class R, class Fetch>
DSOPS_DEVICE auto hold(R row, Fetch fetch) {
  return hold(row, fetch, [](auto, auto fetched) { return fetched; });
}

// Blocks with a wide row have their multiprocessors nearly to themselves, so memory would idle
// while they compute. This fetches into L2 a row that will soon follow.
template <class R, class T>
DSOPS_DEVICE void prefetch_successor(const Rows<T>& x, i64 rows, i64 width) {
  using Blocks = typename R::Blocks;
  if (Blocks::size() > 1 && threadIdx.x == 0) {
    const int share = kHeld<T> * kChunk * blockDim.x, first = Blocks::rank() * share;
    const int threads_ahead = vendor::multiprocessors() * (kMaxThreads * 5 / 8);
    const i64 index = Blocks::index() + threads_ahead / (Blocks::size() * blockDim.x);
    if (index < rows)
      vendor::prefetch_range(x[index] + first, x[index] + lesser<i64>(first + share, width));
  }
  if (!R::kOverflows) return;
  constexpr int kLine = 64 / sizeof(T), kMost = 2048 * kLine;
  const i64 index = row_index() + vendor::multiprocessors();
  const int end = index < rows ? int(lesser<i64>(width, kMost)) : 0;
  const T* const successor = x[index];
  for (int column = threadIdx.x * kLine; column < end; column += blockDim.x * kLine) {
    vendor::prefetch_to_l2(successor + column);
  }
}

// Combines each value across runs of neighbouring threads: a power of two, or the warp if less.
template <int N, class Combine>
DSOPS_DEVICE void reduce_lanes(float (&values)[N], int lanes, Combine combine) {
  const auto steps = [&](int count) {
#pragma unroll
    for (int mask = vendor::kWarp / 2; mask > 0; mask /= 2) {
      if (mask >= count) continue;
#pragma unroll
      for (float& value : values) value = combine(value, vendor::shuffle_xor(value, mask));
    }
  };
  lanes >= vendor::kWarp ? steps(vendor::kWarp) : steps(lanes);  // the first has no branches
}

// Combines each value across the threads of a row, in a fixed order. Every thread gets the result.
// Between two reductions of the same type there must be another one, or a barrier.
template <int N, class Combine, class Blocks>
DSOPS_DEVICE void reduce(float (&values)[N], float identity, Combine combine, Blocks& team) {
  reduce_lanes(values, blockDim.x, combine);
  if (blockDim.x <= vendor::kWarp) return;

  __shared__ float of_warp[N][kMaxThreads / vendor::kWarp];
  const int warps = blockDim.x / vendor::kWarp, first = threadIdx.y * warps;
  if (threadIdx.x % vendor::kWarp == 0) {
#pragma unroll
    for (int n = 0; n < N; ++n) of_warp[n][first + threadIdx.x / vendor::kWarp] = values[n];
  }
  __syncthreads();
  const int lanes = 1 << (32 - __clz(warps - 1)), mine = threadIdx.x & (lanes - 1);
#pragma unroll
  for (int n = 0; n < N; ++n) values[n] = mine < warps ? of_warp[n][first + mine] : identity;
  reduce_lanes(values, lanes, combine);
  team.combine(values, combine);
}

struct Sum {
  DSOPS_DEVICE float operator()(float a, float b) const { return a + b; }
};

struct Larger {
  DSOPS_DEVICE float operator()(float a, float b) const { return at_least(a, b); }
};

template <int N, class Blocks = Team<false>>
DSOPS_DEVICE void reduce_sum(float (&values)[N], Blocks&& team = {}) {
  reduce(values, 0.f, Sum{}, team);
}

template <int N, class Blocks = Team<false>>
DSOPS_DEVICE void reduce_max(float (&values)[N], Blocks&& team = {}) {
  reduce(values, -infinity(), Larger{}, team);
}

}  // namespace dsops::gpu
