// The product on tensor cores, from the codes as they are stored.
//
// A warp takes 32 features, as two tiles of 16, and a slab of 64 bytes of each at a time. Four
// lanes share a feature, with 16 neighbouring bytes each. That is not the order of columns that the
// instruction has in mind, but a sum does not care, so long as x is read in the same order. A
// block's warps are blockDim.y sets of features by blockDim.x / 32 slabs, and share x.
//
// All input comes through a ring of stages in shared memory. Loads into registers would not overlap
// the arithmetic: the GPU counts them together, so a warp that needs one waits for the later ones.
#pragma once

#include "linear/decode.cuh"

namespace dsops::gpu {

constexpr int kTileThreads = 256, kWarpFeatures = 32, kSlabBytes = 64, kRowsInTile = 8;

// The columns of a lane, which must lie in one group.
template <Format Q>
constexpr int kLaneColumns = 4 * kPerWord<Q>;

// Where a chunk of x lies in its row of shared memory, and how long the rows are. The gaps keep any
// eight lanes from reading the same bank.
template <Format Q>
DSOPS_FN int spaced(int chunk) {
  return Q == kInt4 ? chunk + (chunk >> 3) : chunk;
}

template <Format Q>
DSOPS_FN int chunks_in_row(int slabs) {
  return spaced<Q>(slabs * 4 * kLaneColumns<Q> / kChunk) | (Q == kInt4 ? 2 : 1);
}

// A stage, in units of 16 bytes. It starts with the codes.
struct Stage {
  int scale, offset, x, size;

  template <Format Q>
  DSOPS_FN static Stage of(int slabs, int sets, int rows, int scales_per_lane, bool has_offset) {
    const int threads = slabs * sets * vendor::kWarp, scales = threads / 4 * scales_per_lane;
    const int x = 4 * threads + (1 + has_offset) * scales;
    return {4 * threads, 4 * threads + scales, x, x + rows * chunks_in_row<Q>(slabs)};
  }
};

// Its loop has little time to spare, so this is the op in 32 bits, with products taken beforehand.
template <class T>
struct TiledLinear {
  const T* x;
  const u8* data;
  Scales scale;
  const float* offset;
  Table bias;
  T* y;
  Experts experts;
  int rows, features, width, bytes, groups;  // the last three are of a feature
  int x_pitch, block_rows, row_blocks;
  u32 to_group;         // the high word of its product with a byte's index is that byte's group
  int scales_per_lane;  // 4, or 1 if the four lanes of a feature are always in one group
  int stages;
  Stage stage;
};

#if defined(DSOPS_HAS_TENSOR_CORES)

// With ScalesAfter, the codes are multiplied as they are, and each slab's sums are scaled. That
// takes fewer instructions, but needs a slab to lie in one group, and no offset.
template <class T, Format Q, int Tiles, bool ScalesAfter>
DSOPS_DEVICE void multiply_in_tiles(const TiledLinear<T>& op, int first_row, int rows, int expert) {
  constexpr int kLaneChunks = kLaneColumns<Q> / kChunk, kSlabChunks = 4 * kLaneChunks;
  const int lane = threadIdx.x % vendor::kWarp, slab = threadIdx.x / vendor::kWarp;
  const int slabs = blockDim.x / vendor::kWarp, block_features = blockDim.y * kWarpFeatures;
  const int thread = threadIdx.y * blockDim.x + threadIdx.x, threads = blockDim.x * blockDim.y;
  // The last block moves back over its neighbour, so that all of its features exist.
  const int own_feature = blockIdx.x / op.row_blocks * block_features;
  const int first_feature = lesser(own_feature, op.features - block_features);
  const int step_bytes = slabs * kSlabBytes, step_chunks = slabs * kSlabChunks;
  const int pitch = chunks_in_row<Q>(slabs);
  Raw<T>* const shared = static_cast<Raw<T>*>(vendor::shared_memory());

  // Past the end of a row, lanes repeat its last codes, and meet zeros in x.
  const int expert_start = expert == kNoExpert ? 0 : expert * op.features;
  const i64 feature = expert_start + first_feature + threadIdx.y * kWarpFeatures + lane / 4;
  const int scales_per_lane = ScalesAfter ? 1 : op.scales_per_lane;
  const bool shares_scales = scales_per_lane == 1;
  const u8* const data = vendor::kept(op.data + feature * op.bytes);
  const int first_scale = vendor::kept(int(feature + shares_scales * (lane % 4 * 8)) * op.groups);
  const auto scale_index = [&](u32 byte) {
    return first_scale + int(wide_product(byte, op.to_group) >> 32);
  };
  const int own_codes = vendor::kept(4 * thread - 3 * lane),
            own_scales = vendor::kept(thread * scales_per_lane);
  u32 next_byte = slab * kSlabBytes + lane % 4 * 16;
  const auto copy_codes = [&](Raw<T>* stage, u32 byte, u32 i) {
    vendor::start_copy(stage + own_codes + i * vendor::kWarp, data + (byte + 8 * i * op.bytes),
                       true);
  };
  const auto copy_scales = [&](Raw<T>* stage, u32 byte) {
    // The least that can be copied is a word, so a scale of 16 bits comes with its neighbour.
    const auto copy_words = [&](int table, const void* entries, int halves) {
      float* const to = reinterpret_cast<float*>(stage + table) + own_scales;
      const float* const from = static_cast<const float*>(entries) + (scale_index(byte) >> halves);
      vendor::start_copy(to, from);
#pragma unroll
      for (int i = 1; i < 4; ++i) {
        if (!shares_scales) vendor::start_copy(to + i, from + i * (8 * op.groups >> halves));
      }
    };
    copy_words(op.stage.scale, op.scale.data, op.scale.dtype != Scales::kFp32);
    if (Q != kFp8 && !ScalesAfter && op.offset) copy_words(op.stage.offset, op.offset, 0);
  };
  u32 used_byte = next_byte;
  const auto next_scales = [&](const Raw<T>* stage) {
    Raw<T> scales = stage[op.stage.scale + own_scales / 4];
    if (op.scale.dtype == Scales::kFp32) return scales;
    const bool is_high_half = scale_index(lesser<u32>(used_byte, op.bytes - 16)) % 2;
    used_byte += step_bytes;
#pragma unroll
    for (u32& word : scales.word) {
      const u16 half = u16(is_high_half ? word >> 16 : word);
      word = to_bits(op.scale.dtype == Scales::kFp16 ? to_float(fp16{half}) : to_float(bf16{half}));
    }
    return scales;
  };

  // Each thread copies the same chunk of every few rows of x.
  const int copy_row = thread / step_chunks, rows_apart = threads / step_chunks;
  const int copies = vendor::kept((rows - copy_row + rows_apart - 1) / rows_apart);
  const int copy_to = vendor::kept(op.stage.x + copy_row * pitch + spaced<Q>(thread % step_chunks));
  const int from_apart = vendor::kept(rows_apart * op.x_pitch), to_apart = rows_apart * pitch;
  const T* const x = vendor::kept(op.x + i64(first_row + copy_row) * op.x_pitch);
  int next_column = thread % step_chunks * kChunk;
  const auto copy_x = [&](Raw<T>* stage) {
    Raw<T>* to = stage + copy_to;
    const bool exists = next_column < op.width;
    const T* from = x + (exists ? next_column : 0);
    next_column += step_chunks * kChunk;
#pragma unroll 1
    for (int n = 0; n < copies; ++n, from += from_apart, to += to_apart) {
      vendor::start_copy(to, from, exists);
    }
  };

  int x_at[Tiles];
#pragma unroll
  for (int tile = 0; tile < Tiles; ++tile) {
    const int row = lesser(tile * kRowsInTile + lane / 4, rows - 1);
    x_at[tile] = vendor::kept(op.stage.x + row * pitch +
                              spaced<Q>(slab * kSlabChunks + lane % 4 * kLaneChunks));
  }
  float sums[Tiles][2][4] = {};
  const auto multiply = [&](const Raw<T>* stage, auto between_chunks) {
    const Raw<T> scales = next_scales(stage);
    [[maybe_unused]] const Raw<T> offsets =
        Q != kFp8 && !ScalesAfter && op.offset ? stage[op.stage.offset + own_scales / 4] : Raw<T>{};
    float of_step[Tiles][2][4] = {};
    auto& into = ScalesAfter ? of_step : sums;
    Raw<T> codes[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) codes[i] = stage[own_codes + i * vendor::kWarp];
#pragma unroll
    for (int chunk = 0; chunk < kLaneChunks; ++chunk) {
      between_chunks(chunk);
      Raw<T> w[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (ScalesAfter) {
          w[i] = Decoder<T, kInt4>::unscaled(codes[i].word[chunk]);
        } else {
          w[i] = Decoder<T, Q>{from_bits(scales.word[i]), from_bits(offsets.word[i])}(codes[i].word,
                                                                                      chunk);
        }
      }
#pragma unroll
      for (int tile = 0; tile < Tiles; ++tile) {
        const Raw<T> v = Decoder<T, Q>::in_order(stage[x_at[tile] + chunk]);
#pragma unroll
        for (int n = 0; n < 4; ++n) {
          const int half = n % 2, j = n / 2 * 2;
          const u32 *upper = w[2 * half].word + j, *lower = w[2 * half + 1].word + j;
          vendor::multiply_tiles(T{}, into[tile][half], {upper[0], lower[0], upper[1], lower[1]},
                                 v.word[j], v.word[j + 1]);
        }
      }
    }
#pragma unroll
    for (int n = 0; n < (ScalesAfter ? Tiles * 8 : 0); ++n) {
      sums[n / 8][n % 8 / 4][n % 4] +=
          of_step[n / 8][n % 8 / 4][n % 4] * from_bits(scales.word[n % 8 / 2]);
    }
  };

  // A step waits for the oldest stage, and refills the one that the step before it has finished
  // with.
  const int ring = op.stages * op.stage.size;
  int uncopied = op.bytes, to_fill = 0, to_use = 0;
  const auto after = [&](int stage) {
    return stage + op.stage.size == ring ? 0 : stage + op.stage.size;
  };
  const auto fill = [&](auto work) {
    Raw<T>* const stage = shared + to_fill;
    const u32 byte = lesser<u32>(next_byte, op.bytes - 16);
    const bool is_wanted = uncopied > 0;
    if (is_wanted) copy_scales(stage, byte), copy_x(stage);
    // A warp that asks for all its codes at once waits for room in the GPU's queues. So where
    // arithmetic is the limit, it asks for them between chunks.
    constexpr int kBatches = Tiles > 2 ? kLaneChunks : 1;
    work([&](int chunk) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (is_wanted && i * kBatches / 4 == chunk) copy_codes(stage, byte, i);
      }
    });
    vendor::end_batch_of_copies();
    next_byte += step_bytes, uncopied -= step_bytes, to_fill = after(to_fill);
  };
  // Nothing above touches memory, so all of it can run while the kernel before this one ends.
  vendor::wait_for_earlier_kernels();
  vendor::let_next_kernel_start();
#pragma unroll 1
  for (int stage = 1; stage < op.stages; ++stage) {
    fill([&](auto copy) {
#pragma unroll
      for (int chunk = 0; chunk < kLaneChunks; ++chunk) copy(chunk);
    });
  }
#pragma unroll 1
  for (int done = 0; done < op.bytes; done += step_bytes, to_use = after(to_use)) {
    vendor::finish_copies(op.stages - 2);
    __syncthreads();
    fill([&](auto copy) { multiply(shared + to_use, copy); });
  }

  float* const of_slab = reinterpret_cast<float*>(shared);
  __syncthreads();
#pragma unroll
  for (int n = 0; n < Tiles * 8; ++n) {
    const int row = n / 8 * kRowsInTile + lane % 4 * 2 + n % 2;
    const int in_block = threadIdx.y * kWarpFeatures + n % 8 / 2 * 8 + lane / 4;
    const int index = (slab * rows + row) * block_features + in_block;
    if (row < rows) of_slab[index] = sums[n / 8][n % 8 / 4][n % 4];
  }
  __syncthreads();
  const int column = first_feature + threadIdx.y * kWarpFeatures + lane;
  if (column < own_feature || slab >= rows) return;
  const float bias = load_or<T>(op.bias, column, Span<kOne>{}, 0.f)[0];
  // Left to itself, nvcc unrolls both loops, which adds about 4 KB to each kernel on each arch.
#pragma unroll 1
  for (int row = slab; row < rows; row += slabs) {
    float sum = bias;
#pragma unroll
    for (int s = 0; s < kTileThreads / vendor::kWarp; ++s) {
      if (s < slabs) sum += of_slab[(s * rows + row) * block_features + column - first_feature];
    }
    store_one(op.y + i64(first_row + row) * op.features + column, expert == kNoExpert ? 0.f : sum);
  }
}

#endif

// For up to Tiles * 8 rows in a block. It is empty where there are no tensor cores.
template <class T, Format Q, int Tiles, bool ScalesAfter = false>
__global__ void __launch_bounds__(kTileThreads, Tiles < 8 ? 2 : 1)
    tiled_linear_kernel(const TiledLinear<T> op) {
#if defined(DSOPS_HAS_TENSOR_CORES)
  if (op.experts.of_row) vendor::wait_for_earlier_kernels();  // or else multiply_in_tiles does
  int row = blockIdx.x % op.row_blocks * op.block_rows;
  const int end = lesser(row + op.block_rows, op.rows);
  while (row < end) {  // once for each run of rows with one expert
    const int expert = int(op.experts[row]);
    int run_end = op.experts.of_row ? row + 1 : end;
#pragma unroll 1
    while (run_end < end && op.experts[run_end] == expert) ++run_end;
    multiply_in_tiles<T, Q, Tiles, ScalesAfter>(op, row, run_end - row, expert);
    row = run_end;
    if (row < end) __syncthreads();  // before the sums in shared memory are overwritten
  }
#endif
}

}  // namespace dsops::gpu
