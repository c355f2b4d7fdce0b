// Which tiles and steps a block takes, and the ring of stages that they pass through.
#pragma once

#include "linear/hopper/instructions.cuh"
#include "linear/hopper/op.h"

namespace dsops::hopper {

struct Steps {
  int begin, end;
};

// Rows that have one expert, by a tile's features.
struct Tile {
  int first_row, rows, first_feature;
  int first_weight_row;
  bool has_expert;
  Steps steps;  // those of this block
};

template <class S, class T>
DSOPS_DEVICE bool is_gated(const Product<T>& op) {
  return has_few_rows(S::kRows) && op.second_half == kUpWeight;
}

// The blocks of a cluster share out the steps of a tile.
DSOPS_DEVICE Steps share_of_cluster(int all) {
  return {int(all * vendor::cluster_rank() / vendor::cluster_size()),
          int(all * (vendor::cluster_rank() + 1) / vendor::cluster_size())};
}

// Where the run of rows with this expert ends. A whole warp looks.
DSOPS_DEVICE int end_of_run(const Experts& experts, int row, int end, int expert) {
  for (; experts.of_row && row < end; row += vendor::kWarp) {
    const int own = row + threadIdx.x % vendor::kWarp;
    const u32 others = __ballot_sync(0xffffffffu, own < end && experts[own] != expert);
    if (others) return row + __ffs(others) - 1;
  }
  return end;
}

struct Place {
  int chunk, feature_tile;
};

// Tiles are taken in bands of a few chunks of rows, so that those in progress share inputs in L2.
template <class T>
DSOPS_DEVICE Place place_of(const Product<T>& op, u32 index) {
  constexpr u32 kBand = 8;
  const u32 first_chunk = index / (kBand * op.feature_tiles) * kBand;
  const u32 in_band = index - first_chunk * op.feature_tiles;
  const u32 height = lesser(kBand, op.chunks - first_chunk);
  return {int(first_chunk + in_band % height), int(in_band / height)};
}

// Every warp of a block meets the same tiles in the same order.
//
// So that no block idles in a last wave, the steps of the first tiles may be shared out evenly. A
// block's share is at least a tile long, and it works from the end. So it first starts the tile
// that it hands to the next block, and last finishes the one that it takes over.
template <class S, class T, class Body>
DSOPS_DEVICE void for_each_tile(const Product<T>& op, Body body) {
  const u32 count = op.chunks * op.feature_tiles;
  const u32 shared_tiles = can_hand_over(S::kRows) ? op.hand_over.tiles : 0;
  const u32 share_begin = shared_tiles * op.steps * blockIdx.x / gridDim.x;
  u32 share_end = shared_tiles * op.steps * (blockIdx.x + 1) / gridDim.x;
  u32 next_whole_tile = shared_tiles + vendor::cluster_index();
#pragma unroll 1
  while (share_begin < share_end || next_whole_tile < count) {
    u32 index = next_whole_tile;
    Steps steps = share_of_cluster(op.steps);
    if (share_begin < share_end) {
      index = (share_end - 1) / op.steps;
      const u32 tile_begin = index * op.steps, begin = max(share_begin, tile_begin);
      steps = {int(begin - tile_begin), int(share_end - tile_begin)};
      share_end = begin;
    } else {
      next_whole_tile += vendor::cluster_count();
    }
    const Place place = place_of(op, index);
    const int first_feature = place.feature_tile * op.tile_features();
    const int end = lesser((place.chunk + 1) * op.chunk_rows, op.rows);
#pragma unroll 1
    for (int row = place.chunk * op.chunk_rows; row < end;) {
      const int expert = int(op.experts[row]);
      const bool has_expert = expert != kNoExpert;
      const int run_end = end_of_run(op.experts, row + 1, end, expert);
      const int first_weight_row = (has_expert ? expert * op.features : 0) + first_feature;
      body(Tile{row, run_end - row, first_feature, first_weight_row, has_expert, steps});
      row = run_end;
    }
  }
}

// A warp's place in the ring of stages. Each stage has two barriers.
template <class S>
struct Ring {
  u8* stages;
  int index = 0;
  u32 parity = 0;

  DSOPS_DEVICE u8* stage() const { return stages + index * S::kStageBytes; }
  DSOPS_DEVICE u32* factors() const {
    return reinterpret_cast<u32*>(stages + S::kStages * S::kStageBytes + index * S::kFactorBytes);
  }
  DSOPS_DEVICE u32 is_full() const {
    return vendor::shared_address(stages) + S::kStages * (S::kStageBytes + S::kFactorBytes) +
           16 * index;
  }
  DSOPS_DEVICE u32 is_free() const { return is_full() + 8; }
  DSOPS_DEVICE void wait_until_full() const { wait(is_full(), parity); }
  DSOPS_DEVICE void wait_until_free() const { wait(is_free(), parity ^ 1); }

  DSOPS_DEVICE void advance() {
    if (++index == S::kStages) index = 0, parity ^= 1;
  }
  // By fewer steps than there are stages.
  DSOPS_DEVICE Ring advanced(int steps) const {
    const bool wraps = index + steps >= S::kStages;
    return {stages, index + steps - (wraps ? S::kStages : 0), parity ^ wraps};
  }
};

}  // namespace dsops::hopper
