// The warps that decode, multiply and write.
#pragma once

#include "gpu/chunk.cuh"
#include "linear/hopper/decode.cuh"
#include "linear/hopper/schedule.cuh"

namespace dsops::hopper {

// Of a warp's 16 features in a slab, a quad takes two neighbours, so that it can store pairs.
DSOPS_DEVICE int own_feature() { return threadIdx.x / 4 * 2; }

template <class S>
using Sums = float[S::kSlabs][S::kRows / 2];

template <class S>
DSOPS_DEVICE void pin(Sums<S>& sums) {
#pragma unroll
  for (int i = 0; i < S::kSlabs * S::kRows / 2; ++i)
    pin(sums[i / (S::kRows / 2)][i % (S::kRows / 2)]);
}

// This lane's weights in a block of 32 columns of a slab: the first operands of two products.
template <class T, class S>
DSOPS_DEVICE void decode_block(const Decoder<T, S::kFormat>& decode, const u8* stage, int slab,
                               int block, u32 (&weights)[2][4]) {
  constexpr int kWordsForEight = 8 / kPerWord<S::kFormat>;
  struct alignas(8) Factors {
    u32 of_feature[2];
  };
  const int first = slab * kSlabFeatures + own_feature();
  const Factors factors = *reinterpret_cast<const Factors*>(stage + S::kFactorsAt +
                                                            4 * (block * S::kFactorPitch + first));
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    // The copy has swizzled the pieces of 16 bytes, so that eight rows lie in different banks.
    const u32 start = (own_feature() + half) * S::kFeatureBytes;
    const u32 swizzled = start | (start >> 3 & (S::kFeatureBytes - 16));
    const u8* const codes = stage + S::kCodesAt + slab * kSlabFeatures * S::kFeatureBytes;
#pragma unroll
    for (int piece = 0; piece < kWordsForEight; ++piece) {
      const u32 at = swizzled ^ 16 * (block * kWordsForEight + piece);
      const Words words = *reinterpret_cast<const Words*>(codes + at);
#pragma unroll
      for (int word = 0; word < 4; word += kWordsForEight) {
        const int eighth = (4 * piece + word) / kWordsForEight;
        weights[eighth / 2][eighth % 2 * 2 + half] =
            decode(words.word + word, factors.of_feature[half]);
      }
    }
  }
}

template <class T, class S>
DSOPS_DEVICE void multiply(Ring<S>& ring, int steps, Sums<S>& sums) {
  constexpr int kBatchBlocks = S::kIsLarge ? 1 : S::kBlocksAtOnce == 2 ? SMALL_BATCH : 2;
  // With few rows the copies are the limit, so a stage is freed as soon as possible. With many,
  // the tensor cores are, so the next stage's products start first.
  constexpr bool kFreesAtOnce = S::kRows <= FREE_ROWS;
  const Decoder<T, S::kFormat> decode;
  u32 stage_to_free = 0;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ring.advance()) {
    ring.wait_until_full();
    const u8* const stage = ring.stage();
    const u64 x = swizzled_rows(vendor::shared_address(stage));
#pragma unroll
    for (int first = 0; first < S::kBlocks; first += kBatchBlocks) {
      u32 weights[kBatchBlocks][S::kSlabs][2][4];
#pragma unroll
      for (int i = 0; i < kBatchBlocks * S::kSlabs; ++i) {
        const int block = i / S::kSlabs, slab = i % S::kSlabs;
        decode_block<T, S>(decode, stage, slab, first + block, weights[block][slab]);
      }
      begin_products();
#pragma unroll
      for (int i = 0; i < 2 * kBatchBlocks; ++i) {
        const int column = first * kBlockColumns + 16 * i;
        const int byte = column / kBoxColumns * S::kBoxBytes + column % kBoxColumns * 2;
#pragma unroll
        for (int slab = 0; slab < S::kSlabs; ++slab) {
          start_product(T{}, sums[slab], weights[i / 2][slab][i % 2], x + byte / 16);
        }
      }
      end_products();
      finish_products<1>();
      if (!kFreesAtOnce && first == 0 && step > 0) arrive(stage_to_free);
    }
    stage_to_free = ring.is_free();
    if (kFreesAtOnce) {
      finish_products<0>();
      arrive(stage_to_free);
    }
  }
  if (!kFreesAtOnce) {
    finish_products<0>();
    arrive(stage_to_free);
  }
}

// Writes a lane's part of a slab of y, four sums at a time: two rows of two features.
template <class T>
struct Writer {
  T* y;
  i64 pitch;
  int rows, features;  // how many exist, from the lane's first on
  float bias[2];
  bool has_expert;

  DSOPS_DEVICE Writer(const Product<T>& op, const Tile& tile, int slab) {
    const int row = threadIdx.x % 4 * 2;
    const int feature = tile.first_feature + slab * kSlabFeatures + own_feature();
    pitch = op.features;
    y = op.y + (tile.first_row + row) * pitch + feature;
    features = op.features - feature;
    rows = features > 0 ? tile.rows - row : 0;
    has_expert = tile.has_expert;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      bias[i] = i < features ? gpu::load_or<T>(op.bias, feature + i, gpu::Span<gpu::kOne>{}, 0.f)[0]
                             : 0.f;
    }
  }

  DSOPS_DEVICE void operator()(int eighth, const float* sums) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = 8 * eighth + i;
      const u32 pair = gpu::pack<T>({{sums[i] + bias[0], sums[2 + i] + bias[1]}}).word[0];
      if (row < rows) *reinterpret_cast<u32*>(y + row * pitch) = has_expert ? pair : 0;
    }
  }
};

// Each block leaves its sums in its own stages, and adds and writes a share of everyone's.
template <class T, class S>
DSOPS_DEVICE void add_in_cluster(const Product<T>& op, const Tile& tile, const Sums<S>& sums,
                                 u8* stages) {
  constexpr int kEighths = S::kRows / 8;
  Words* const own = reinterpret_cast<Words*>(stages) + threadIdx.x;
  sync_first_threads<kMultiplyingThreads>();  // all have finished with the stages
#pragma unroll
  for (int i = 0; i < S::kSlabs * kEighths; ++i) {
    const float* const four = sums[i / kEighths] + 4 * (i % kEighths);
    own[i * kMultiplyingThreads] = {to_bits(four[0]), to_bits(four[1]), to_bits(four[2]),
                                    to_bits(four[3])};
  }
  sync_cluster();
  const int blocks = vendor::cluster_size();
  const int first_eighth = (vendor::cluster_rank() + threadIdx.x / vendor::kWarp) % blocks;
#pragma unroll 1
  for (int slab = 0; slab < S::kSlabs; ++slab) {
    const Writer<T> write(op, tile, slab);
#pragma unroll 2
    for (int eighth = first_eighth; 8 * eighth < tile.rows; eighth += blocks) {
      const u32 at = vendor::shared_address(own + (slab * kEighths + eighth) * kMultiplyingThreads);
      Words parts[kMostInCluster] = {};
#pragma unroll
      for (int rank = 0; rank < kMostInCluster; ++rank) {
        if (rank < blocks) parts[rank] = load_from_block(at, rank);
      }
      float total[4] = {};
#pragma unroll
      for (int i = 0; i < 4 * kMostInCluster; ++i)
        total[i % 4] += from_bits(parts[i / 4].word[i % 4]);
      write(eighth, total);
    }
  }
  sync_cluster();  // a block's shared memory must outlive the others' reads
}

template <class T, class S>
DSOPS_DEVICE void multiply_and_write(const Product<T>& op, Ring<S> ring) {
  const Steps steps(op.steps);
  for_each_tile<S>(op, [&](const Tile& tile) {
    Sums<S> sums = {};
    pin<S>(sums);
    multiply<T>(ring, steps.end - steps.begin, sums);
    pin<S>(sums);
    if (vendor::cluster_size() > 1) return add_in_cluster<T, S>(op, tile, sums, ring.stages);
#pragma unroll
    for (int slab = 0; slab < S::kSlabs; ++slab) {
      const Writer<T> write(op, tile, slab);
#pragma unroll
      for (int eighth = 0; eighth < S::kRows / 8; ++eighth) write(eighth, sums[slab] + 4 * eighth);
    }
  });
}

}  // namespace dsops::hopper
