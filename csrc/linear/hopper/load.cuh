// The warps that fill the stages.
#pragma once

#include "gpu/chunk.cuh"
#include "linear/hopper/decode.cuh"
#include "linear/hopper/schedule.cuh"

namespace dsops::hopper {

// An earlier kernel may still be writing the weight, but fetching it into L2 is safe even so.
template <class S, class T>
DSOPS_DEVICE void prefetch_first_steps(const Product<T>& op) {
  constexpr int kSteps = 2;
  const bool starts_copies = threadIdx.x == kMultiplyingThreads;
  if (starts_copies) prefetch_map(op.x), prefetch_map(op.codes[0]), prefetch_map(op.codes[1]);
  const Place place = place_of(op, vendor::cluster_index());
  if (op.experts.of_row || place.chunk > 0 || op.hand_over.tiles) return;

  const Steps steps = share_of_cluster(op.steps);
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

// Only a chunk's rows of x are copied. The tile's other rows keep what shared memory held, and
// their sums are never written.
template <class S, class T>
DSOPS_DEVICE void start_copies(const Product<T>& op, const Tile& tile, int step,
                               const Ring<S>& ring) {
  constexpr int kHalfCodeBytes = kHalfFeatures * S::kFeatureBytes;
  const u32 stage = vendor::shared_address(ring.stage());
  const int halves_with_x = op.second_half == kMoreColumns ? 2 : 1;
  const int copy_bytes = op.copy_rows * kBoxRowBytes;
  const int x_bytes = halves_with_x * S::kBoxes * S::kCopiesInBox * copy_bytes;
  arrive_expecting(ring.is_full(), 2 * kHalfCodeBytes + x_bytes);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    copy_box(stage + S::kCodesAt + half * kHalfCodeBytes, op.codes[half],
             op.step_of(half, step) * S::kFeatureBytes, tile.first_weight_row + op.feature_of(half),
             ring.is_full());
  }
  for (int half = 0; half < halves_with_x; ++half) {
#pragma unroll
    for (int box = 0; box < S::kBoxes; ++box) {
      const u32 to = stage + half * S::kXBytes + box * S::kBoxBytes;
      const int column = op.step_of(half, step) * S::kColumns + box * kBoxColumns;
#pragma unroll
      for (int i = 0; i < S::kCopiesInBox; ++i) {
        const int row = tile.first_row + i * op.copy_rows;
        copy_box(to + i * copy_bytes, op.x, column, row, ring.is_full());
      }
    }
  }
}

template <class S, class T>
DSOPS_DEVICE void copy_codes_and_x(const Product<T>& op, Ring<S> ring) {
  for_each_tile<S>(op, [&](const Tile& tile) {
#pragma unroll 1
    for (int step = tile.steps.begin; step < tile.steps.end; ++step, ring.advance()) {
      ring.wait_until_free();
      if (threadIdx.x % vendor::kWarp == 0) start_copies(op, tile, step, ring);
      __syncwarp();
    }
  });
}

// A lane's share of the scales or offsets of a span in half a tile: one block of columns, in every
// few features.
struct LaneEntries {
  static constexpr int kFeaturesApart = vendor::kWarp / kSpanBlocks;
  static constexpr int kCount = kHalfFeatures / kFeaturesApart;
  u32 first, last, apart;  // indices in the whole table; features past the end repeat the last
  u32 bits[kCount];

  template <class Entry>
  DSOPS_DEVICE void load(const void* table) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      bits[i] = static_cast<const Entry*>(table)[lesser(first + i * apart, last)];
    }
  }

  // Calls store(word, bits).
  template <class Store>
  DSOPS_DEVICE void each(u32* first_word, int words_per_feature, Store store) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      store(first_word[i * kFeaturesApart * words_per_feature], bits[i]);
    }
  }
};

// Fills the factors of a span's stages, for S::kTurnHalves halves of the tile.
template <class S, class T>
DSOPS_DEVICE void fill_span(const Product<T>& op, const Tile& tile, Steps span, int first_half,
                            const Ring<S>& ring) {
  constexpr float kUnit = decoding(T{}, S::kFormat).unit;
  const auto in_t = [](float x) { return gpu::pack<T>({{x, 0.f}}).word[0]; };
  const Scales::Dtype dtype = op.scale[0].dtype;
  const int lane = threadIdx.x % vendor::kWarp, feature = lane / kSpanBlocks;
  const int step_in_span = lane % kSpanBlocks / S::kBlocks, block = lane % S::kBlocks;
  const int step = span.begin + step_in_span;
  const int last_weight_row = tile.first_weight_row - tile.first_feature + op.features - 1;

  LaneEntries of_half[S::kTurnHalves];
  const auto each_half = [&](auto body) {
#pragma unroll
    for (int i = 0; i < S::kTurnHalves; ++i) body(of_half[i], first_half + i);
  };
  each_half([&](LaneEntries& entries, int half) {
    const u32 group = op.group_of(op.step_of(half, step) * S::kBlocks + block);
    entries.first = (tile.first_weight_row + op.feature_of(half) + feature) * op.groups + group;
    entries.last = last_weight_row * op.groups + group;
    entries.apart = entries.kFeaturesApart * op.groups;
  });
  if (dtype == Scales::kFp32) {
    each_half([&](LaneEntries& entries, int half) { entries.load<u32>(op.scale[half].data); });
  } else {
    each_half([&](LaneEntries& entries, int half) { entries.load<u16>(op.scale[half].data); });
  }
#pragma unroll 1
  for (int i = 0; i < span.end - span.begin; ++i) ring.advanced(i).wait_until_free();
  if (step >= span.end) return;

  // A multiplying lane's two weights have their factors side by side.
  const int words_per_feature = is_gated<S>(op) ? 2 : 1;
  const int words_per_half = is_gated<S>(op) ? 1 : kHalfFeatures;
  const Ring<S> own = ring.advanced(step_in_span);
  u32* const words = own.factors() + block * S::kFactorPitch + feature * words_per_feature;
  const auto each = [&](auto store) {
    each_half([&](const LaneEntries& entries, int half) {
      entries.each(words + half * words_per_half, words_per_feature, store);
    });
  };
  if (dtype == scales_dtype(T{})) {  // the usual case, in one instruction
    each([&](u32& word, u32 bits) { word = vendor::fma_pairs(T{}, bits, in_t(kUnit), 0); });
  } else if (dtype == Scales::kFp16) {
    each([&](u32& word, u32 bits) { word = in_t(gpu::to_float(fp16{u16(bits)}) * kUnit); });
  } else {
    const int shift = dtype == Scales::kBf16 ? 16 : 0;
    each([&](u32& word, u32 bits) { word = in_t(from_bits(bits << shift) * kUnit); });
  }
  if (S::kFormat != kFp8 && op.offset[0]) {
    each_half([&](LaneEntries& entries, int half) { entries.load<u32>(op.offset[half]); });
    each([&](u32& word, u32 bits) { word |= in_t(from_bits(bits)) << 16; });
  }
  arrive(own.is_full());
}

// Whatever the scales' dtype and the group size, a stage gets a scale and an offset in T for each
// block. Every feature's scales lie in another line of the L1 cache, which wgmma needs too, so one
// load serves a span of several steps. The warps take turns, so several loads are under way at
// once. A warp that skips more steps than there are stages could mistake an earlier phase of a
// barrier for its own.
template <class S, class T>
DSOPS_DEVICE void fill_factors(const Product<T>& op, Ring<S> ring, int turn) {
  for_each_tile<S>(op, [&](const Tile& tile) {
#pragma unroll 1
    for (int step = tile.steps.begin; step < tile.steps.end; step += S::kSpanSteps) {
      const Steps span{step, lesser(step + S::kSpanSteps, tile.steps.end)};
      const int first_half = turn * S::kTurnHalves;
      if (first_half < 2) fill_span(op, tile, span, S::kTurnHalves == 2 ? 0 : first_half, ring);
      __syncwarp();
      ring = ring.advanced(span.end - span.begin);
      turn = turn + 1 == kScaleWarps ? 0 : turn + 1;
    }
  });
}

}  // namespace dsops::hopper
