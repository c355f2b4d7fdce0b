// What the launcher and the kernel agree on: the shapes of tiles, and the layout of a stage.
#pragma once

#include "linear/op.h"

namespace dsops::hopper {

constexpr int kMultiplyingWarps = 8, kScaleWarps = 3;
constexpr int kMultiplyingThreads = kMultiplyingWarps * vendor::kWarp;
constexpr int kThreads = kMultiplyingThreads + (1 + kScaleWarps) * vendor::kWarp;
constexpr int kSlabFeatures = 16 * kMultiplyingWarps;  // those of one wgmma in each warp
constexpr int kBlockColumns = 32;                      // these always lie in one group
constexpr int kBoxColumns = 64;                        // of x: 128 bytes, which wgmma can swizzle
constexpr int kMostStages = 8, kMostInCluster = 8;

// A tile of y is Rows by Slabs * 128 features. A stage holds what one step along the width needs.
template <Format Q, int Rows, int Slabs>
struct Shape {
  static constexpr Format kFormat = Q;
  static constexpr int kRows = Rows, kSlabs = Slabs, kFeatures = Slabs * kSlabFeatures;
  static constexpr bool kIsLarge = Rows * Slabs > 128;
  static constexpr int kBlocksAtOnce = Rows <= SMALL_ROWS ? 2 : 1;  // on a multiprocessor

  static constexpr int kColumns = kIsLarge ? 64 : Rows <= LONG_ROWS && Q == kInt4 ? 256 : 128;
  static constexpr int kBlocks = kColumns / kBlockColumns, kBoxes = kColumns / kBoxColumns;
  static constexpr int kFeatureBytes = kColumns / kPerWord<Q> * 4;

  // A stage has x's boxes, the codes, and a word of factors for each block and feature.
  static constexpr int kBoxBytes = Rows * 128, kCodesAt = kBoxes * kBoxBytes;
  static constexpr int kFactorsAt = kCodesAt + kFeatures * kFeatureBytes;
  // The padding puts a warp's stores into different banks.
  static constexpr int kFactorPitch = kFeatures + vendor::kWarp / kBlocks;
  static constexpr int kStageBytes = (kFactorsAt + 4 * kBlocks * kFactorPitch + 1023) / 1024 * 1024;
};

// The driver's description of a matrix and of the boxes that are copied out of it.
struct alignas(64) TensorMap {
  u8 bytes[128];
};

template <class T>
struct Product {
  TensorMap x, codes;
  Scales scale;
  const float* offset;
  Table bias;
  T* y;
  Experts experts;
  int rows, features, groups;  // the last is of a feature
  u32 to_group;                // the high word of its product with a block's index is the group
  int chunk_rows;              // a tile's rows, or 1 for scattered experts
  int chunks, feature_tiles, steps, stages;
  int knob;
};

}  // namespace dsops::hopper
