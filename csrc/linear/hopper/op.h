// What the launcher and the kernel agree on: the shapes of tiles, and the layout of a stage.
#pragma once

#include "linear/op.h"

namespace dsops::hopper {

constexpr int kMultiplyingWarps = 8, kScaleWarps = 3;
constexpr int kMultiplyingThreads = kMultiplyingWarps * vendor::kWarp;
constexpr int kThreads = kMultiplyingThreads + (1 + kScaleWarps) * vendor::kWarp;
constexpr int kTileFeatures = 16 * kMultiplyingWarps;
constexpr int kHalfFeatures = kTileFeatures / 2;  // those of the four warps of one wgmma
constexpr int kBlockColumns = 32;                 // these always lie in one group
constexpr int kBoxColumns = 64;                   // of x: 128 bytes, which wgmma can swizzle
constexpr int kBoxRowBytes = 2 * kBoxColumns;
constexpr int kMostRowsAtOnce = 256;  // of x, in one copy or one wgmma
constexpr int kSpanBlocks = 8;        // whose scales are loaded together
constexpr int kMostParts = 8;         // that a tile's width is split into
constexpr int kSharedBytes = 227 * 1024, kMostStages = 8;
constexpr int kMostColumnsInRing = 1024;  // copying further ahead is slower, by up to an eighth

// The columns of a step. Longer steps have fewer barriers, but a stage must stay small.
DSOPS_FN constexpr int step_columns(Format format, int tile_rows) {
  if (tile_rows > 128) return 64;
  return tile_rows <= 32 && format == kInt4 ? 256 : 128;
}

// What the second half of a tile is. Only tiles of few rows have the last two kinds.
enum SecondHalf {
  kMoreFeatures,
  // The same features, in every other step's columns. That makes twice as many tiles of a small
  // layer. A stage then holds x for each half.
  kMoreColumns,
  kUpWeight,  // the same features of a gated product's second weight
};

DSOPS_FN constexpr bool has_few_rows(int tile_rows) { return tile_rows <= 64; }

// Tiles of more rows take long enough to be worth handing from one block to the next.
DSOPS_FN constexpr bool can_hand_over(int tile_rows) { return tile_rows > 128; }

// Where each block leaves the sums of a tile that the next block finishes, and says that it has.
struct HandOver {
  int tiles;  // how many of the first tiles are shared out by steps; may be 0
  float* sums;
  u32* flags;

  static i64 sum_count(i64 blocks, int tile_rows) { return blocks * tile_rows * kTileFeatures; }
  static i64 size(i64 blocks, int tile_rows) { return sum_count(blocks, tile_rows) + blocks; }
};

// A tile of y has Rows rows. A stage holds what one step along the width needs.
template <Format Q, int Rows>
struct Shape {
  static constexpr Format kFormat = Q;
  static constexpr int kRows = Rows, kColumns = step_columns(Q, Rows);
  static constexpr int kBlocks = kColumns / kBlockColumns, kBoxes = kColumns / kBoxColumns;
  static constexpr int kFeatureBytes = kColumns / kPerWord<Q> * 4;

  static constexpr int kSpanSteps = kSpanBlocks / kBlocks;
  // How many halves of the tile a warp loads a span's scales for, and how many lanes fill a stage.
  static constexpr int kTurnHalves = kSpanSteps == 1 ? 2 : 1;
  static constexpr int kFillingLanes = 2 / kTurnHalves * vendor::kWarp / kSpanSteps;

  // A stage has x's boxes and the codes.
  static constexpr int kBoxBytes = Rows * kBoxRowBytes, kXBytes = kBoxes * kBoxBytes;
  static constexpr int kCopiesInBox = Rows <= kMostRowsAtOnce ? 1 : 2;
  static constexpr int kCodesAt = has_few_rows(Rows) ? 2 * kXBytes : kXBytes;
  static constexpr int kStageBytes = kCodesAt + kTileFeatures * kFeatureBytes;
  // Its factors are a word for each block and feature. They follow the last stage, and the padding
  // puts a warp's stores for a span into different banks. Two barriers for each stage come last.
  static constexpr int kFactorPitch = kTileFeatures + vendor::kWarp / kSpanBlocks;
  static constexpr int kFactorBytes = 4 * kBlocks * kFactorPitch;
  static constexpr int kAllOfStage = kStageBytes + kFactorBytes + 16;

  static constexpr int kStagesThatFit = kSharedBytes / kAllOfStage;
  static constexpr int kUsefulStages = lesser(kMostStages, kMostColumnsInRing / kColumns);
  static constexpr int kStages = lesser(kStagesThatFit, kUsefulStages);
  static_assert(kStageBytes % 1024 == 0, "for the swizzling");
  static_assert(kStages > kTurnHalves * kSpanSteps, "see fill_factors");
  static_assert(kStages * kStageBytes >= 4 * Rows * kTileFeatures, "see add_parts");
};

// For each eight rows, a lane has four sums: two rows with its first weight, then with its second.
template <class S>
using Sums = float[S::kRows / 2];

// The driver's description of a matrix and of the boxes that are copied out of it.
struct alignas(64) TensorMap {
  u8 bytes[128];
};

template <class T>
struct Product {
  TensorMap x, codes[2];  // these three are for each half
  Scales scale[2];
  const float* offset[2];
  Table bias;
  T* y;
  Experts experts;
  int rows, features, groups;  // the last is of a feature
  u32 to_group;                // see group_of
  int chunk_rows;              // at most a tile's rows
  int copy_rows;               // of x, in one copy
  int chunks, feature_tiles, steps;
  SecondHalf second_half;
  HandOver hand_over;
  int activation;

  DSOPS_FN int tile_features() const {
    return second_half == kMoreFeatures ? kTileFeatures : kHalfFeatures;
  }

  // Where a half of a tile starts: in its features, and in steps' columns.
  DSOPS_FN int feature_of(int half) const {
    return second_half == kMoreFeatures ? half * kHalfFeatures : 0;
  }
  DSOPS_FN int step_of(int half, int step) const {
    return second_half == kMoreColumns ? 2 * step + half : step;
  }

  // Blocks past the end of a row repeat its last group, and meet zeros in x.
  DSOPS_FN u32 group_of(u32 block) const {
    return lesser<u32>(wide_product(2 * block, to_group) >> 32, groups - 1);
  }
};

}  // namespace dsops::hopper
