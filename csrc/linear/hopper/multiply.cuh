// The warps that decode, multiply and write.
#pragma once

#include "gpu/chunk.cuh"
#include "linear/hopper/decode.cuh"
#include "linear/hopper/hand_over.cuh"

namespace dsops::hopper {

// A quad multiplies two of the stage's 128 rows of codes. They are neighbouring features, so that
// it can store pairs, or else one feature's gate and up.
DSOPS_DEVICE int own_quad() { return threadIdx.x / 4; }

DSOPS_DEVICE int row_of_codes(int which, bool is_gated) {
  return is_gated ? which * kHalfFeatures + own_quad() : 2 * own_quad() + which;
}

// What a lane reads from a stage for a block of 32 columns, for its two weights.
template <class S>
struct Block {
  static constexpr int kPieces =
      8 / kPerWord<S::kFormat>;  // of 16 bytes; so the words of 8 columns
  struct alignas(8) Factors {
    u32 of_weight[2];
  } factors;
  Words codes[2][kPieces];

  DSOPS_DEVICE void read(const Ring<S>& ring, int block, bool is_gated) {
    const u8* const stage = ring.stage();
#pragma unroll
    for (int weight = 0; weight < 2; ++weight) {
      // The copy has swizzled the pieces, so that eight rows lie in different banks.
      const u32 start = row_of_codes(weight, is_gated) * S::kFeatureBytes;
      const u32 swizzled = start | (start >> 3 & (S::kFeatureBytes - 16));
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        const u32 at = swizzled ^ 16 * (block * kPieces + piece);
        codes[weight][piece] = *reinterpret_cast<const Words*>(stage + S::kCodesAt + at);
      }
    }
    const int word = block * S::kFactorPitch + 2 * own_quad();
    factors = *reinterpret_cast<const Factors*>(ring.factors() + word);
  }

  // The first operand of the product with the block's first or second 16 columns.
  template <class T>
  DSOPS_DEVICE void decode(const Decoder<T, S::kFormat>& decoder, int which,
                           u32 (&weights)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int weight = i % 2, word = (2 * which + i / 2) * kPieces;
      weights[i] = decoder(codes[weight][word / 4].word + word % 4, factors.of_weight[weight]);
    }
  }
};

// A tile with more rows than one instruction takes uses the same decoded weights twice.
template <class T, class S>
DSOPS_DEVICE void start_tile_product(Sums<S>& sums, const u32 (&weights)[4], u64 x) {
  if constexpr (S::kRows <= kMostRowsAtOnce) {
    start_product(T{}, sums, weights, x);
  } else {
    constexpr int kFirstRows = 144, kOtherRows = S::kRows - kFirstRows;
    auto& first_sums = reinterpret_cast<float (&)[kFirstRows / 2]>(sums[0]);
    auto& other_sums = reinterpret_cast<float (&)[kOtherRows / 2]>(sums[kFirstRows / 2]);
    start_product(T{}, first_sums, weights, x);
    start_product(T{}, other_sums, weights, x + kFirstRows * kBoxRowBytes / 16);
  }
}

// A step is two batches of products. Each batch is read while the one before it is being
// multiplied.
template <class T, class S>
DSOPS_DEVICE void multiply(Ring<S>& ring, int steps, int x_at, bool is_gated, Sums<S>& sums) {
  constexpr int kBatchBlocks = S::kBlocks / 2, kBatchProducts = 2 * kBatchBlocks;
  const Decoder<T, S::kFormat> decoder;
  Block<S> blocks[kBatchBlocks];
  const auto read_batch = [&](int batch) {
#pragma unroll
    for (int i = 0; i < kBatchBlocks; ++i) blocks[i].read(ring, batch * kBatchBlocks + i, is_gated);
  };
  ring.wait_until_full();
  read_batch(0);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const u64 x = swizzled_rows(vendor::shared_address(ring.stage()) + x_at);
#pragma unroll
    for (int batch = 0; batch < 2; ++batch) {
      u32 weights[kBatchProducts][4];
#pragma unroll
      for (int i = 0; i < kBatchProducts; ++i) blocks[i / 2].decode(decoder, i % 2, weights[i]);
      if (batch == 0) read_batch(1);
      begin_products();
#pragma unroll
      for (int i = 0; i < kBatchProducts; ++i) {
        const int column = 16 * (batch * kBatchProducts + i);
        const int byte = column / kBoxColumns * S::kBoxBytes + column % kBoxColumns * 2;
        start_tile_product<T, S>(sums, weights[i], x + byte / 16);
      }
      end_products();
    }
    const u32 finished_stage = ring.is_free();
    ring.advance();
    if (step + 1 < steps) {
      ring.wait_until_full();
      read_batch(0);
    }
    finish_products();
    arrive(finished_stage);
  }
}

// Writes a lane's part of a tile, four sums at a time.
template <class T, class S>
struct Writer {
  const Product<T>& op;
  T* y;
  int rows;  // how many exist, from the lane's first on
  float bias[2] = {};
  bool has_expert;

  DSOPS_DEVICE Writer(const Product<T>& op, const Tile& tile)
      : op(op), has_expert(tile.has_expert) {
    const int row = threadIdx.x % 4 * 2;
    const int feature =
        tile.first_feature + (row_of_codes(0, is_gated<S>(op)) & (op.tile_features() - 1));
    y = op.y + i64(tile.first_row + row) * op.features + feature;
    rows = feature < op.features ? tile.rows - row : 0;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (rows > 0) bias[i] = gpu::load_or<T>(op.bias, feature + i, gpu::Span<gpu::kOne>{}, 0.f)[0];
    }
  }

  DSOPS_DEVICE void operator()(int eighth, const float* sums) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = 8 * eighth + i;
      T* const at = y + i64(row) * op.features;
      if (is_gated<S>(op)) {
        if (row < rows) gpu::store_one(at, gated(op.activation, sums[i], sums[2 + i]));
      } else {
        const u32 pair = gpu::pack<T>({{sums[i] + bias[0], sums[2 + i] + bias[1]}}).word[0];
        if (row < rows) *reinterpret_cast<u32*>(at) = has_expert ? pair : 0;
      }
    }
  }
};

// Where the width was split, over a cluster or a tile's halves, each part leaves its sums in
// its block's stages, and then adds and writes a share of everyone's.
template <class T, class S>
DSOPS_DEVICE void add_parts(const Writer<T, S>& write, int rows, bool halves_split,
                            const Sums<S>& sums, u8* stages) {
  Words* const all = reinterpret_cast<Words*>(stages);
  sync_first_threads<kMultiplyingThreads>();  // all have finished with the stages
#pragma unroll
  for (int eighth = 0; eighth < S::kRows / 8; ++eighth) {
    const float* const four = sums + 4 * eighth;
    all[eighth * kMultiplyingThreads + threadIdx.x] = {to_bits(four[0]), to_bits(four[1]),
                                                       to_bits(four[2]), to_bits(four[3])};
  }
  sync_cluster();

  constexpr int kHalfThreads = kMultiplyingThreads / 2;
  const int parts = vendor::cluster_size() << halves_split;
  const int own_half = halves_split ? threadIdx.x / kHalfThreads : 0;
  const int own_part = (vendor::cluster_rank() << halves_split) + own_half;
  const int thread = threadIdx.x - own_half * kHalfThreads;
  const auto load = [&](int eighth, int part) {
    const int half = halves_split ? part % 2 : 0;
    const Words* const there = all + eighth * kMultiplyingThreads + half * kHalfThreads + thread;
    return load_from_block(vendor::shared_address(there), part >> halves_split);
  };
  // Another block's memory is slow to answer, so several eighths are asked for at once.
  constexpr int kAtOnce = S::kRows >= 64 ? 4 : 1;
#pragma unroll 1
  for (int first = (own_part + thread / vendor::kWarp) % parts; 8 * first < rows;
       first += kAtOnce * parts) {
    Words loaded[kAtOnce][kMostParts] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce * kMostParts; ++i) {
      const int eighth = first + i / kMostParts * parts, part = i % kMostParts;
      if (part < parts && 8 * eighth < rows) loaded[i / kMostParts][part] = load(eighth, part);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      float total[4] = {};
#pragma unroll
      for (int j = 0; j < 4 * kMostParts; ++j)
        total[j % 4] += from_bits(loaded[i][j / 4].word[j % 4]);
      write(first + i * parts, total);
    }
  }
  sync_cluster();  // a block's shared memory must outlive the others' reads
}

template <class T, class S>
DSOPS_DEVICE void multiply_and_write(const Product<T>& op, Ring<S> ring, int warp) {
  const bool halves_split = has_few_rows(S::kRows) && op.second_half == kMoreColumns;
  const int x_at = halves_split && warp >= kMultiplyingWarps / 2 ? S::kXBytes : 0;
  const bool hands_over = can_hand_over(S::kRows) && op.hand_over.tiles;
  for_each_tile<S>(op, [&](const Tile& tile) {
    Sums<S> sums = {};
    if (hands_over && tile.steps.begin > 0) take_sums<S>(op.hand_over, sums);
    pin(sums);
    multiply<T>(ring, tile.steps.end - tile.steps.begin, x_at, is_gated<S>(op), sums);
    pin(sums);
    if (hands_over && tile.steps.end < op.steps) return give_sums<S>(op.hand_over, sums);
    const Writer<T, S> write(op, tile);
    if (vendor::cluster_size() > 1 || halves_split) {
      return add_parts<T, S>(write, tile.rows, halves_split, sums, ring.stages);
    }
#pragma unroll
    for (int eighth = 0; eighth < S::kRows / 8; ++eighth) write(eighth, sums + 4 * eighth);
  });
}

}  // namespace dsops::hopper
