#include "gpu/launch.cuh"
#include "norm/backward.cuh"
#include "norm/exports.h"
#include "norm/kernels.cuh"

namespace dsops {
using namespace gpu;

template <class T>
void run(const Norm<T>& op, const Call& call) {
  const bool aligned =
      whole_chunks(op.width, op.x, op.residual, op.weight.table, op.bias, op.y, op.total);
  launch_rows(norm_kernel<T, WholeRow<T>>, norm_kernel<T, LooseRow<T>>, norm_kernel<T, WideRow<T>>,
              aligned, op, call);
}

// Whether every eighth row, of every array, starts as far from an aligned address.
template <class T>
static bool is_in_phase(const NormBackward<T>& op) {
  const auto like_dx = [&](const Rows<T>& rows) {
    const bool starts_alike = (u64(rows.data) - u64(op.dx)) % 16 == 0;
    return starts_alike && !rows.strides.jumps && (rows.strides.pitch - op.width) % kChunk == 0;
  };
  return like_dx(op.x) && like_dx(op.dy) && (!op.dtotal.data || like_dx(op.dtotal));
}

// Returns the number of parts that it has summed into, or 0 if these rows need two passes.
template <class T>
static i64 in_one_pass(const NormBackward<T>& op, const Call& call) {
  constexpr int kThreads = kNormBackwardThreads, K = kNormBackwardHeld;
  const bool whole =
      whole_chunks(op.width, op.x, op.weight.table, op.dy, op.dtotal, op.dx, op.partial);
  // Unaligned loads stall the kernel, which then pays only by saving a launch.
  if (!whole && !is_in_phase(op) && op.rows > 16 * op.parts) return 0;
  const auto keeps_phase = [&](i64 teams) {
    return op.width % kChunk == 0 || teams % kChunk == 0 || teams == op.rows;
  };
  const auto at_most = [&](i64 teams) {
    return keeps_phase(teams) || teams < kChunk ? teams : teams & -kChunk;
  };
  const bool is_plain = op.weight.offset == 0.f && (sizeof(T) == 4 || !op.weight.table.is_fp32) &&
                        !(op.x.strides.jumps || op.dy.strides.jumps || op.dtotal.strides.jumps);
  const auto loose = [&](i64 teams) {
    return is_plain && is_in_phase(op) && keeps_phase(teams)
               ? norm_backward_kernel<T, kLoose, true>
               : norm_backward_kernel<T, kLoose, false>;
  };

  if (fits(op.width, K, kThreads)) {
    const i64 parts = at_most(op.parts);
    dim3 block = row_geometry(op.rows, op.width, K, vendor::kWarp, kThreads).block;
    block.y = u32(lesser<i64>(block.y, ceil_div(op.rows, parts)));
    launch(!whole     ? loose(parts)
           : is_plain ? norm_backward_kernel<T, kWhole, true>
                      : norm_backward_kernel<T, kWhole, false>,
           {parts, block}, op, call);
    return parts;
  }
  const i64 team = ceil_div(op.width, kThreads * K * kChunk);
  const i64 at_once = teams_at_once(norm_backward_kernel<T, kLoose, false>, team, kThreads, call);
  if (!at_once) return 0;
  // Three turns of most of the GPU are quicker than one of half of it.
  const int turns = 4 * at_most(at_once) < 3 * at_once ? 3 : 1;
  const i64 parts = at_most(lesser(op.parts, turns * at_once));
  launch(loose(parts), team_geometry(parts, op.width, K, int(team)), op, call);
  return parts;
}

template <class T>
static i64 in_two_passes(NormBackward<T> op, const Call& call) {
  const i64 at_once = lesser<i64>(op.width, kNormBackwardThreads * kHeld<T> * kChunk);
  launch(norm_terms_kernel<T>, row_geometry(op.rows, at_once, kHeld<T>, vendor::kWarp), op, call);
  const i64 tiles = ceil_div(op.width, kTileColumns);
  const i64 enough = lesser(ceil_div(24 * op.parts, tiles), ceil_div(op.rows, kTileRows));
  op.parts = lesser(op.parts, enough);
  launch(norm_columns_kernel<T>, {op.parts * tiles, dim3(vendor::kWarp, kTileRows)}, op, call);
  return op.parts;
}

template <class T>
void run(const NormBackward<T>& given, const Call& call) {
  NormBackward<T> op = given;
  op.parts = in_one_pass(given, call);
  if (!op.parts) op.parts = in_two_passes(given, call);
  launch(norm_sums_kernel<T>,
         {ceil_div(2 * op.width, kPartColumns), dim3(kPartColumns, kPartThreads)}, op, call);
}

}  // namespace dsops
