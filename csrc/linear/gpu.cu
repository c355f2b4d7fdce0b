#include "gpu/launch.cuh"
#include "linear/exports.h"
#include "linear/gated.cuh"
#include "linear/hopper/launcher.h"
#include "linear/plain.cuh"
#include "linear/tiles.cuh"

namespace dsops {
using namespace gpu;

template <class T, Format Q>
static auto tiled_kernel(int rows, bool may_scale_after) {
  const i64 tiles = ceil_div(rows, kRowsInTile);
  if (tiles > 2) return tiles > 4 ? tiled_linear_kernel<T, Q, 8> : tiled_linear_kernel<T, Q, 4>;
  if constexpr (Q == kInt4) {
    if (may_scale_after)
      return tiles > 1 ? tiled_linear_kernel<T, Q, 2, true> : tiled_linear_kernel<T, Q, 1, true>;
  }
  return tiles > 1 ? tiled_linear_kernel<T, Q, 2> : tiled_linear_kernel<T, Q, 1>;
}

// A block multiplies all of its tiles for each expert that it meets, so it should meet few.
template <class T>
static i64 most_rows_in_block(const Linear<T>& op) {
  if (!op.experts.of_row) return 8 * kRowsInTile;
  if (op.experts.are_scattered(op.rows)) return 1;
  return kRowsInTile * lesser<i64>(ceil_div(op.rows, op.experts.count * kRowsInTile), 8);
}

// Launches the tensor cores' kernel and returns true, if it suits the op and the GPU.
template <Format Q, class T>
static bool in_tiles(const Linear<T>& op, const Call& call) {
  const Layout& layout = op.layout;
  const i64 bytes = layout.bytes(layout.width), group_bytes = layout.bytes(layout.group_size);
  const bool has_whole_lanes = (layout.width | layout.group_size) % kLaneColumns<Q> == 0;
  const bool fits_32_bits =
      ((layout.rows | op.rows | op.x.strides.pitch) >> 24 | bytes >> 18) == 0 &&
      (layout.groups_per_row == 1 || group_bytes < 1 << 14) && layout.groups() >> 31 == 0;
  const bool has_whole_words = (u64(op.scale.data) | layout.groups() * op.scale.size()) % 4 == 0;
  const bool suits = has_whole_lanes && fits_32_bits && has_whole_words &&
                     op.features >= kWarpFeatures && !op.x.strides.jumps &&
                     whole_chunks(layout.width, op.x, op.data);
  if (!suits || compiled_arch(tiled_linear_kernel<T, Q, 1>, call) < 80) return false;

  // A large GPU needs some hundred blocks. Beyond those, more rows in a block decode a weight less
  // often, and more features read x less often.
  constexpr int kEnoughFeatures = 96 * kWarpFeatures;
  int row_blocks = int(ceil_div(op.rows, most_rows_in_block(op)));
  while (op.features * row_blocks < kEnoughFeatures && op.rows > row_blocks * kRowsInTile)
    row_blocks *= 2;
  const int rows = int(ceil_div(op.rows, row_blocks));
  row_blocks = int(ceil_div(op.rows, rows));
  const bool are_few = rows <= 2 * kRowsInTile;
  int sets = are_few ? 2 : 4;
  while (sets > 1 && op.features * lesser(row_blocks, 8) < sets * kEnoughFeatures) sets /= 2;
  const i64 blocks = ceil_div(op.features, sets * kWarpFeatures) * row_blocks;

  const int scales_per_lane = layout.groups_per_row == 1 || group_bytes % kSlabBytes == 0 ? 1 : 4;
  const auto stage = [&](int slabs) {
    return Stage::of<Q>(slabs, sets, rows, scales_per_lane, op.offset);
  };
  const int room = most_shared_bytes(call) / 16;
  int slabs = kTileThreads / vendor::kWarp / sets;
  while (slabs > 1 && (2 * stage(slabs).size > room || slabs / 2 * kSlabBytes >= bytes)) slabs /= 2;
  // Blocks that share a multiprocessor cover each other's waits.
  const bool share = blocks > 128 && rows <= 4 * kRowsInTile;
  const int stages = lesser(room / stage(slabs).size, are_few ? 3 : share ? 2 : 4);
  const int for_sums = slabs * rows * sets * kWarpFeatures * int(sizeof(float));

  const u32 to_group = layout.groups_per_row == 1 ? 0 : u32(ceil_div(1ll << 32, group_bytes));
  launch(tiled_kernel<T, Q>(rows, scales_per_lane == 1 && !op.offset),
         {blocks, dim3(slabs * vendor::kWarp, sets), 1,
          std::max(16 * stages * stage(slabs).size, for_sums)},
         TiledLinear<T>{op.x.data, op.data, op.scale, op.offset, op.bias, op.y, op.experts,
                        int(op.rows), int(op.features), int(layout.width), int(bytes),
                        int(layout.groups_per_row), int(op.x.strides.pitch), rows, row_blocks,
                        to_group, scales_per_lane, stages, stage(slabs)},
         call);
  return true;
}

static Geometry plain_geometry(i64 rows, i64 features, int rows_in_warp = kPlainRows) {
  return {ceil_div(features, kPlainWarps) * ceil_div(rows, rows_in_warp),
          dim3(vendor::kWarp, kPlainWarps)};
}

template <class T>
void run(const Linear<T>& op, const Call& call) {
  const Layout& layout = op.layout;
  if constexpr (sizeof(T) == 2) {
#if defined(DSOPS_HAS_HOPPER_KERNELS)
    if (hopper::try_launch(op, call)) return;
#endif
    const auto tiled = layout.floating    ? in_tiles<kFp8, T>
                       : layout.bits == 8 ? in_tiles<kInt8, T>
                                          : in_tiles<kInt4, T>;
    if (!op.is_gated() && tiled(op, call)) return;
  }
  const bool whole = layout.width % layout.group_size == 0 &&
                     whole_chunks(layout.group_size, op.x, op.data, op.up.data);
  launch(whole ? plain_linear_kernel<T, kWhole> : plain_linear_kernel<T, kPart>,
         plain_geometry(op.rows, op.features, plain_rows(op.experts)), op, call);
}

template <class T>
void run(const GatedLinear<T>& op, const Call& call) {
  launch(gated_linear_kernel<T>, plain_geometry(op.rows, op.features), op, call);
}

}  // namespace dsops
