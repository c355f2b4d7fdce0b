// The product on tensor cores, from the codes as they are stored.
//
// A warp takes 32 features, as two tiles of 16, and a slab of 64 bytes of each at a time. Four lanes
// share a feature, with 16 neighbouring bytes each. That is not the order of columns that the
// instruction has in mind, but a sum does not care, so long as x is read in the same order. A block's
// warps are blockDim.y sets of features by blockDim.x / 32 slabs, and share x in shared memory.
#pragma once

#include "gpu/chunk.cuh"
#include "gpu/matrix.cuh"
#include "linear/op.h"

namespace dsops::gpu {

constexpr int kTileThreads = 512, kWarpFeatures = 32, kSlabBytes = 64, kRowsInTile = 8;
constexpr int kMostSets = 4;         // of features, in a block
constexpr int kMostRowsBySlabs = 64;  // what shared memory holds of x, twice over

// The columns of a lane, which must lie in one group.
template <Format Q>
constexpr int kLaneColumns = 4 * kPerWord<Q>;

template <class T>
struct TiledLinear {
  Linear<T> op;
  Divisor by_group;
  int block_rows, row_blocks;
  int ahead, early;
};

#if defined(DSOPS_HAS_TENSOR_CORES)

template <class T>
DSOPS_DEVICE u32 twice(float x) {
  return pack<T>(filled(x)).word[0];
}

// From this number on, T's last bit is worth 1.
DSOPS_DEVICE float whole_steps(fp16) { return 1024.f; }
DSOPS_DEVICE float whole_steps(bf16) { return 128.f; }

// Turns a lane's codes into weights, a chunk at a time.
template <class T, Format Q, bool Two = false>
struct Decoder {
  float scale, offset;

  DSOPS_DEVICE Raw<T> operator()(const Raw<u8, 16>& codes, int chunk) const {
    Floats w;
#pragma unroll
    for (int j = 0; j < kChunk; j += 2) {
      const u32 word = codes.word[2 * chunk + j / 4], byte = j % 4;
      if constexpr (Q == kFp8) {  // one bit to the right, it is an fp16 of a 256th the size
        const u32 high = vendor::pick_bytes(word, 0, 0x1404 + byte * 0x1010);
        vendor::unpack_fp16((high & 0x80008000u) | (high >> 1 & 0x3f803f80u), w[j], w[j + 1]);
        w[j] *= 256.f * scale, w[j + 1] *= 256.f * scale;
      } else {  // in the last bits of 2^23, a byte needs no conversion
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const u32 bits = vendor::pick_bytes(word ^ 0x80808080u, 0x4b000000u, 0x7440 + byte + i);
          w[j + i] = (from_bits(bits) - (8388608.f + 128.f)) * scale + offset;
        }
      }
    }
    return pack<T>(w);
  }

  DSOPS_DEVICE static Raw<T> in_order(const Raw<T>& x) { return x; }
};

// Nibbles come too fast for fp32, so this works on pairs of T: those of columns j and j + 4.
template <class T, bool Two>
struct Decoder<T, kInt4, Two> {
  float scale, offset;

  DSOPS_DEVICE Raw<T> operator()(const Raw<u8, 16>& codes, int chunk) const {
    const u32 eight = twice<T>(whole_steps(T{}) + 8.f), less = twice<T>(-whole_steps(T{}) - 8.f);
    const u32 high = twice<T>(scale), low = twice<T>(scale - unpack(Raw<T>{{high}})[0]);
    Raw<T> w;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const u32 biased = vendor::mask_and_flip(codes.word[chunk] >> 4 * j, 0x000f000fu, eight);
      const u32 code = vendor::fma_pairs(T{}, biased, twice<T>(1.f), less);
      w.word[j] = vendor::fma_pairs(T{}, code, high, Two ? vendor::fma_pairs(T{}, code, low, twice<T>(offset)) : twice<T>(offset));
    }
    return w;
  }

  DSOPS_DEVICE static Raw<T> in_order(const Raw<T>& x) {
    const auto pair = [&](int j) {
      return vendor::pick_bytes(x.word[j / 2], x.word[j / 2 + 2], j % 2 ? 0x7632 : 0x5410);
    };
    return {{pair(0), pair(1), pair(2), pair(3)}};
  }
};

// Where a chunk of x lies in its row of shared memory. No eight lanes then read the same bank.
template <Format Q>
DSOPS_DEVICE int swizzled(int chunk, int row) {
  return chunk ^ (Q == kInt4 ? (chunk >> 3 & 1) | (row & 1) << 1 : row & 1);
}

template <class T, Format Q, int Tiles, bool Two = false>
DSOPS_DEVICE void multiply_in_tiles(const TiledLinear<T>& grid) {
  constexpr int kLaneChunks = kLaneColumns<Q> / kChunk, kSlabChunks = 4 * kLaneChunks;
  __shared__ union {
    Raw<T> x[2][kMostRowsBySlabs * kSlabChunks];
    float sums[kMostRowsBySlabs * kMostSets * kWarpFeatures];
  } shared;
  const Linear<T>& op = grid.op;
  const int width = int(op.layout.width), bytes = int(op.layout.bytes(width));
  const int features = int(op.layout.rows), groups = int(op.layout.groups_per_row);
  const int lane = threadIdx.x % vendor::kWarp, slab = threadIdx.x / vendor::kWarp;
  const int slabs = blockDim.x / vendor::kWarp, block_features = blockDim.y * kWarpFeatures;
  const int thread = threadIdx.y * blockDim.x + threadIdx.x, threads = blockDim.x * blockDim.y;
  const int first_row = blockIdx.x % grid.row_blocks * grid.block_rows;
  const int first_feature = blockIdx.x / grid.row_blocks * block_features;
  const int rows = lesser(grid.block_rows, int(op.rows) - first_row);
  const int step_bytes = slabs * kSlabBytes, step_chunks = slabs * kSlabChunks;
  // Lanes past the last feature repeat it.
  const auto feature_at = [&](int in_warp) {
    return i64(lesser<int>(first_feature + threadIdx.y * kWarpFeatures + in_warp, features - 1));
  };

  // L2 stays coherent, so this need not wait for the kernel before.
  const auto prefetch = [&](int step) {
    const int byte = step * step_bytes + slab * kSlabBytes;
    if (byte < bytes) vendor::prefetch_to_l2(op.data + feature_at(lane) * bytes + byte);
  };
  for (int step = 0; step < grid.ahead; ++step) prefetch(step);
  for (int group = slab * 16; grid.ahead && group < groups; group += slabs * 16) {
    vendor::prefetch_to_l2(op.scale + feature_at(lane) * groups + group);
  }
  vendor::wait_for_earlier_kernels();
  if (grid.early) vendor::let_next_kernel_start();

  struct Fetched {
    Raw<u8, 16> codes[4];
    Decoder<T, Q, Two> decoder[4];
  } next;
  const auto fetch = [&](int step) {
    const int byte = step * step_bytes + slab * kSlabBytes + lane % 4 * 16;
    const int group = int(grid.by_group.divide(byte * kPerWord<Q> / 4));
    next = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (byte >= bytes) break;
      const i64 feature = feature_at(lane / 4 + 8 * i);
      next.codes[i] = load<16>(op.data + feature * bytes + byte, Span<kWhole>{});
      next.decoder[i].scale = op.scale[feature * groups + group];
      if (Q != kFp8 && op.offset) next.decoder[i].offset = op.offset[feature * groups + group];
    }
    const int shift = 31 - __clz(step_chunks);
#pragma unroll 1
    for (int index = thread; index < rows * step_chunks; index += threads) {
      const int row = index >> shift, chunk = index & (step_chunks - 1);
      const int column = (step * step_chunks + chunk) * kChunk;
      vendor::start_copy(&shared.x[step & 1][swizzled<Q>(index, row)],
                         op.x[first_row + row] + (column < width ? column : 0), column < width);
    }
    if (grid.ahead) prefetch(step + grid.ahead);
  };

  float sums[Tiles][2][4] = {};
  fetch(0);
#pragma unroll 1
  for (int step = 0; step * step_bytes < bytes; ++step) {
    vendor::finish_copies();
    __syncthreads();
    const Fetched now = next;
    if ((step + 1) * step_bytes < bytes) fetch(step + 1);
#pragma unroll
    for (int chunk = 0; chunk < kLaneChunks; ++chunk) {
      Raw<T> w[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) w[i] = now.decoder[i](now.codes[i], chunk);
#pragma unroll
      for (int tile = 0; tile < Tiles; ++tile) {
        const int row = lesser(tile * kRowsInTile + lane / 4, rows - 1);
        const int index = row * step_chunks + slab * kSlabChunks + lane % 4 * kLaneChunks + chunk;
        const Raw<T> x = Decoder<T, Q>::in_order(shared.x[step & 1][swizzled<Q>(index, row)]);
#pragma unroll
        for (int n = 0; n < 4; ++n) {
          const int half = n % 2, j = n / 2 * 2;
          const u32 *upper = w[2 * half].word + j, *lower = w[2 * half + 1].word + j;
          vendor::multiply_tiles(T{}, sums[tile][half], {upper[0], lower[0], upper[1], lower[1]},
                                 x.word[j], x.word[j + 1]);
        }
      }
    }
  }

  __syncthreads();
#pragma unroll
  for (int n = 0; n < Tiles * 8; ++n) {
    const int row = n / 8 * kRowsInTile + lane % 4 * 2 + n % 2;
    const int feature = threadIdx.y * kWarpFeatures + n % 8 / 2 * 8 + lane / 4;
    const int index = (slab * rows + row) * block_features + feature;
    if (row < rows) shared.sums[index] = sums[n / 8][n % 8 / 4][n % 4];
  }
  __syncthreads();
  for (int index = thread; index < rows * block_features; index += threads) {
    const int feature = first_feature + index % block_features;
    if (feature >= features) continue;
    float sum = load_or<T>(op.bias, feature, Span<kOne>{}, 0.f)[0];
    for (int s = 0; s < slabs; ++s) sum += shared.sums[s * rows * block_features + index];
    store_one(op.y + i64(first_row + index / block_features) * features + feature, sum);
  }
}

#endif

// For up to Tiles * 8 rows in a block. It is empty where there are no tensor cores.
template <class T, Format Q, int Tiles, bool Two = false>
__global__ void __launch_bounds__(kTileThreads, 1) tiled_linear_kernel(const TiledLinear<T> grid) {
#if defined(DSOPS_HAS_TENSOR_CORES)
  multiply_in_tiles<T, Q, Tiles, Two>(grid);
#endif
}

}  // namespace dsops::gpu
