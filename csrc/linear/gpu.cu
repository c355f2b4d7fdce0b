#include "gpu/launch.cuh"
#include "linear/exports.h"
#include "linear/plain.cuh"
#include "linear/tiles.cuh"

namespace dsops {
using namespace gpu;

// Launches the tensor cores' kernel and returns true, if it suits the op and the GPU.
template <Format Q, class T>
static bool in_tiles(const Linear<T>& op, const Call& call) {
  const Layout& layout = op.layout;
  constexpr i64 kMost = 1 << 24;  // it counts in 32 bits
  const bool suits = layout.width % kLaneColumns<Q> == 0 && layout.group_size % kLaneColumns<Q> == 0 &&
                     whole_chunks(layout.width, op.x, op.data) &&
                     (layout.width | layout.rows | op.rows) < kMost;
  if (!suits || compiled_arch(tiled_linear_kernel<T, Q, 1>, call) < 80) return false;

  const i64 row_blocks = ceil_div(op.rows, tune("T_ROWS", 4 * kRowsInTile));
  const int rows = int(ceil_div(op.rows, row_blocks));
  // More features in a block read x less often, but a large GPU needs some hundred blocks.
  int sets = kMostSets;
  while (sets > 1 && layout.rows * row_blocks < 96 * sets * kWarpFeatures) sets /= 2;
  sets = tune("T_SETS", sets);
  int slabs = tune("T_WARPS", kTileThreads / vendor::kWarp) / sets;
  const i64 bytes = layout.bytes(layout.width);
  while (slabs > 1 && (slabs * rows > kMostRowsBySlabs || slabs / 2 * kSlabBytes >= bytes)) slabs /= 2;
  const int ahead = tune("T_PRE", 512) / (slabs * kSlabBytes);
  constexpr bool k2 = Q == kInt4;
  launch(tune("T_TWO", 0) ? (rows <= 8 ? tiled_linear_kernel<T, Q, 1, k2> : rows <= 16 ? tiled_linear_kernel<T, Q, 2, k2> : tiled_linear_kernel<T, Q, 4, k2>) : rows <= kRowsInTile       ? tiled_linear_kernel<T, Q, 1>
         : rows <= 2 * kRowsInTile ? tiled_linear_kernel<T, Q, 2>
                                   : tiled_linear_kernel<T, Q, 4>,
         {ceil_div(layout.rows, sets * kWarpFeatures) * row_blocks, dim3(slabs * vendor::kWarp, sets)},
         TiledLinear<T>{op, divisor(layout.group_size), rows, int(row_blocks), ahead, tune("T_EARLY", 1)}, call);
  return true;
}

template <class T>
void run(const Linear<T>& op, const Call& call) {
  const Layout& layout = op.layout;
  if constexpr (sizeof(T) == 2) {
    const auto tiled = layout.floating    ? in_tiles<kFp8, T>
                       : layout.bits == 8 ? in_tiles<kInt8, T>
                                          : in_tiles<kInt4, T>;
    if (tiled(op, call)) return;
  }
  const bool whole =
      layout.width % layout.group_size == 0 && whole_chunks(layout.group_size, op.x, op.data);
  const i64 blocks = ceil_div(layout.rows, kPlainWarps) * ceil_div(op.rows, kPlainRows);
  launch(whole ? plain_linear_kernel<T, kWhole> : plain_linear_kernel<T, kPart>,
         {blocks, dim3(vendor::kWarp, kPlainWarps)}, op, call);
}

}  // namespace dsops
