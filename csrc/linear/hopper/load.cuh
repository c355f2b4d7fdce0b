// The warps that fill the stages.
#pragma once

#include "gpu/chunk.cuh"
#include "linear/hopper/decode.cuh"
#include "linear/hopper/schedule.cuh"

namespace dsops::hopper {

// An earlier kernel may still be writing the weight, but fetching it into L2 is safe even so.
template <class S, class T>
DSOPS_DEVICE void prefetch_first_steps(const Product<T>& op) {
  constexpr int kSteps = 4;
  const bool starts_copies = threadIdx.x == kMultiplyingThreads;
  if (starts_copies) prefetch_map(op.x), prefetch_map(op.codes[0]), prefetch_map(op.codes[1]);
  const Place place = place_of(op, vendor::cluster_index());
  if (op.experts.of_row || place.chunk > 0) return;

  const Steps steps(op.steps);
  const int first_feature = place.feature_tile * op.tile_features();
  const int end = starts_copies ? lesser(steps.begin + kSteps, steps.end) : 0;
  for (int step = steps.begin; step < end; ++step) {
    for (int half = 0; half < 2; ++half) {
      prefetch_box(op.codes[half], op.step_of(half, step) * S::kFeatureBytes,
                   first_feature + op.feature_of(half));
    }
  }
  const int half = threadIdx.x / kHalfFeatures;
  const int feature = first_feature + op.feature_of(half) + threadIdx.x % kHalfFeatures;
  if (half < 2 && feature < op.features) {
    const u32 group = op.group_of(op.step_of(half, steps.begin) * S::kBlocks);
    vendor::prefetch_to_l2((op.scale[half] + (feature * op.groups + group)).data);
  }
}

template <class S, class T>
DSOPS_DEVICE void start_copies(const Product<T>& op, const Tile& tile, int step,
                               const Ring<S>& ring) {
  constexpr int kHalfCodeBytes = kHalfFeatures * S::kFeatureBytes;
  const u32 stage = vendor::shared_address(ring.stage());
  const int halves_with_x = op.second_half == kMoreColumns ? 2 : 1;
  arrive_expecting(ring.is_full(), 2 * kHalfCodeBytes + halves_with_x * S::kXBytes);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    copy_box(stage + S::kCodesAt + half * kHalfCodeBytes, op.codes[half],
             op.step_of(half, step) * S::kFeatureBytes, tile.first_weight_row + op.feature_of(half),
             ring.is_full());
  }
  for (int half = 0; half < halves_with_x; ++half) {
#pragma unroll
    for (int box = 0; box < S::kBoxes; ++box) {
      copy_box(stage + half * S::kXBytes + box * S::kBoxBytes, op.x,
               op.step_of(half, step) * S::kColumns + box * kBoxColumns, tile.first_row,
               ring.is_full());
    }
  }
}

template <class S, class T>
DSOPS_DEVICE void copy_codes_and_x(const Product<T>& op, Ring<S> ring) {
  const Steps steps(op.steps);
  for_each_tile(op, [&](const Tile& tile) {
#pragma unroll 1
    for (int step = steps.begin; step < steps.end; ++step, ring.advance()) {
      ring.wait_until_free();
      if (threadIdx.x % vendor::kWarp == 0) start_copies(op, tile, step, ring);
      __syncwarp();
    }
  });
}

// A lane's share of one step's scales or offsets: one block of columns, in every few features.
template <class S>
struct LaneEntries {
  static constexpr int kFeaturesApart = vendor::kWarp / S::kBlocks;
  static constexpr int kCount = kTileFeatures / kFeaturesApart;
  // Indices in the whole table, for each half. Features past the end repeat the last.
  u32 first[2], last[2], apart;
  u32 bits[kCount];

  template <class Entry>
  DSOPS_DEVICE void load(const void* first_table, const void* second_table) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int half = i / (kCount / 2);
      const u32 index = lesser(first[half] + i % (kCount / 2) * apart, last[half]);
      bits[i] = load_with_neighbours(static_cast<const Entry*>(half ? second_table : first_table) +
                                     index);
    }
  }

  // Calls store(word, bits). A lane's two weights have their factors side by side.
  template <class Store>
  DSOPS_DEVICE void each(u32* of_block, int feature, bool is_gated, Store store) const {
    const int features_apart = is_gated ? 2 : 1, halves_apart = is_gated ? 1 : kHalfFeatures;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int half = i / (kCount / 2), in_half = feature + i % (kCount / 2) * kFeaturesApart;
      store(of_block[half * halves_apart + in_half * features_apart], bits[i]);
    }
  }
};

// Whatever the scales' dtype and the group size, the stage gets a scale and an offset in T for each
// block. The warps take the steps in turn, so several steps' loads are under way at once. That
// needs at least as many stages as warps, or one could mistake an earlier phase of a barrier for
// its own.
template <class S, class T>
DSOPS_DEVICE void fill_factors(const Product<T>& op, Ring<S> ring, int steps_to_skip) {
  constexpr float kUnit = decoding(T{}, S::kFormat).unit;
  const auto in_t = [](float x) { return gpu::pack<T>({{x, 0.f}}).word[0]; };
  const Scales::Dtype dtype = op.scale[0].dtype;
  const int lane = threadIdx.x % vendor::kWarp;
  const int block = lane % S::kBlocks, feature = lane / S::kBlocks;
  const Steps steps(op.steps);
  for_each_tile(op, [&](const Tile& tile) {
    const int last_weight_row = tile.first_weight_row - tile.first_feature + op.features - 1;
#pragma unroll 1
    for (int step = steps.begin; step < steps.end; ++step, ring.advance()) {
      if (steps_to_skip-- > 0) continue;
      steps_to_skip = kScaleWarps - 1;

      LaneEntries<S> entries;
      entries.apart = entries.kFeaturesApart * op.groups;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const u32 group = op.group_of(op.step_of(half, step) * S::kBlocks + block);
        entries.first[half] =
            (tile.first_weight_row + op.feature_of(half) + feature) * op.groups + group;
        entries.last[half] = last_weight_row * op.groups + group;
      }
      if (dtype == Scales::kFp32) {
        entries.template load<u32>(op.scale[0].data, op.scale[1].data);
      } else {
        entries.template load<u16>(op.scale[0].data, op.scale[1].data);
      }
      ring.wait_until_free();
      u32* const factors = reinterpret_cast<u32*>(ring.stage() + S::kFactorsAt);
      const auto each = [&](auto store) {
        entries.each(factors + block * S::kFactorPitch, feature, is_gated<S>(op), store);
      };
      if (dtype == Scales::kFp16) {
        each([&](u32& word, u32 bits) { word = in_t(gpu::to_float(fp16{u16(bits)}) * kUnit); });
      } else {
        const int shift = dtype == Scales::kBf16 ? 16 : 0;
        each([&](u32& word, u32 bits) { word = in_t(from_bits(bits << shift) * kUnit); });
      }
      if (S::kFormat != kFp8 && op.offset[0]) {
        entries.template load<u32>(op.offset[0], op.offset[1]);
        each([&](u32& word, u32 bits) { word |= in_t(from_bits(bits)) << 16; });
      }
      arrive(ring.is_full());
      __syncwarp();
    }
  });
}

}  // namespace dsops::hopper
