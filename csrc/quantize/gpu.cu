#include "gpu/launch.cuh"
#include "quantize/dequantize.cuh"
#include "quantize/exports.h"
#include "quantize/kernels.cuh"
#include "quantize/search.cuh"

namespace dsops {
using namespace gpu;

template <class T, Producer P>
void run(const Quantizer<T, P>& op, const Call& call) {
  const Layout& layout = op.layout;
  const bool aligned = whole_chunks(layout.width, op.x, op.other, op.weight, op.total, op.data);
  if constexpr (P == kAddRmsNorm) {
    const i64 size = layout.group_size;
    const bool in_warp = size >= kChunk && kChunk * vendor::kWarp % size == 0;
    const Geometry rows = row_geometry(layout.rows, layout.width, kHeld<T>, vendor::kWarp);
    if (aligned && fits(layout.width, kHeld<T>) && (in_warp || size == layout.width)) {
      return launch(add_rms_norm_kernel<T, kWhole>, rows, op, call);
    }
    launch(add_rms_norm_kernel<T, kPart>, rows, op, call);
  }
  const auto groups = [&](int held, int least_lanes = 1) {
    return row_geometry(layout.groups(), layout.group_size, held, least_lanes);
  };
  const bool is_held = fits(layout.group_size, kHeld<T>);
  // The norm gets here only with unusual groups, which are not worth a kernel of their own.
  if constexpr (P != kAddRmsNorm) {
    if (is_held && aligned && whole_chunks(layout.group_size)) {
      return launch(quantize_kernel<T, P, WholeGroup<T>>, groups(kHeld<T>), op, call);
    }
  }
  if constexpr (P == kInput) {
    if (is_held && layout.bits == 8 && !op.seed) {
      return launch(quantize_kernel<T, P, CutGroup<T>>, groups(kHeld<T>, kCutGroupLanes), op, call);
    }
  }
  launch(quantize_kernel<T, P, AnyGroup>, groups(kAnyGroupHeld), op, call);
}

template <class T>
void run(const Search<T>& op, const Call& call) {
  const AnySearch any{
      {{nullptr, op.x.strides}, op.importance, op.data, op.scale, op.offset, op.layout},
      {const_cast<T*>(op.x.data), scales_dtype(T{})}};
  launch(search_kernel, {ceil_div(op.layout.groups(), kSearchThreads), dim3(kSearchThreads)}, any,
         call);
}

template <class T>
void run(const Dequantize<T>& op, const Call& call) {
  const Layout& layout = op.layout;
  const bool whole =
      layout.width % layout.group_size == 0 && whole_chunks(layout.group_size, op.x, op.data);
  const i64 blocks = ceil_div(layout.rows * layout.width, kDequantizeThreads * kChunk);
  launch(whole ? dequantize_kernel<T, kWhole> : dequantize_kernel<T, kPart>,
         {blocks, dim3(kDequantizeThreads)}, op, call);
}

}  // namespace dsops
