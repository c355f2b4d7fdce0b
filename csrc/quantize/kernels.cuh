// Each group is one row in the sense of row.cuh, but for the norm's kernel, which takes real rows.
#pragma once

#include "common/random.h"
#include "norm/kernels.cuh"
#include "pointwise/activations.h"
#include "quantize/chunks.cuh"
#include "quantize/op.h"

namespace dsops::gpu {

// Raises the largest -x and the largest x so far. The second becomes +inf if any x is not finite.
template <Fit F>
DSOPS_DEVICE void widen_range(float (&extremes)[2], Span<F> span, const Floats& x) {
  float zero_if_finite = 0.f;
  span.each([&](int j) {
    extremes[0] = at_least(-x[j], extremes[0]);
    extremes[1] = at_least(x[j], extremes[1]);
    zero_if_finite = fmaf(x[j], 0.f, zero_if_finite);
  });
  if (zero_if_finite != 0.f) extremes[1] = infinity();
}

// Writes a chunk's codes at `data`. `block` numbers its random bits.
template <class Op, Fit F>
DSOPS_DEVICE void encode(const Op& op, const Encoder& encoder, Floats x, u8* data, Span<F> span,
                         u64 block) {
  // Only bytes that are rounded to nearest can be cut anywhere.
  constexpr bool kIsCut = F == kLoose || F == kOne;
  const bool is_stochastic = !kIsCut && op.is_stochastic();
  const bool needs_clamp = is_stochastic || !op.is_symmetric();
  if (op.layout.floating) {
    for_chunk([&](int j) { x[j] = encoder.quotient(x[j]); });
  } else if (needs_clamp) {
    for_chunk([&](int j) { x[j] = encoder.steps(x[j]); });
  }
  if (is_stochastic) {
    u32 words[4];
    philox(*op.seed, block, words);
    const auto noise = [&](int j) { return dither(words[j / 2] >> (j % 2 * 16)); };
    if (op.layout.floating) {
      for_chunk([&](int j) { x[j] = snap_to_fp8(x[j], noise(j)); });
    } else {
      for_chunk([&](int j) { x[j] += noise(j); });
    }
  }
  if (op.layout.floating) return store(data, span, pack_fp8(x));
  u32 codes[kChunk];
  if (needs_clamp) {
    for_chunk([&](int j) { codes[j] = span.has(j) ? encoder.round(x[j]) : 0; });
  } else {
    for_chunk([&](int j) { codes[j] = encoder.symmetric_code(x[j]); });
  }
  if (kIsCut || op.layout.bits == 8) {
    const Raw<u8> bytes{{vendor::low_bytes(codes[0], codes[1], codes[2], codes[3]),
                         vendor::low_bytes(codes[4], codes[5], codes[6], codes[7])}};
    store(data, span, bytes);
  } else {
    const u32 even = vendor::low_bytes(codes[0], codes[2], codes[4], codes[6]);
    const u32 odd = vendor::low_bytes(codes[1], codes[3], codes[5], codes[7]);
    store(data, nibble_bytes(span), Raw<u8, 4>{{(even & 0x0f0f0f0fu) | (odd << 4 & 0xf0f0f0f0u)}});
  }
}

template <class T, Fit F>
DSOPS_DEVICE Raw<T> normalized(const Raw<T>& total, float rstd, const Table& weights, i64 column,
                               Span<F> span) {
  const Floats weight = load_or<T>(weights, column, span, 1.f);
  Floats y = unpack(total);
  span.each([&](int j) { y[j] = y[j] * rstd * weight[j]; });
  return pack<T>(y);
}

template <class T>
using WholeGroup = FixedRow<kWhole, kHeld<T>>;
// For a group that starts anywhere, and has at least so many threads.
constexpr int kCutGroupLanes = 4;
template <class T>
using CutGroup = Row<kLoose, kHeld<T>, 0, kLooseLanes / kCutGroupLanes>;
// Unaligned accesses are quicker when more threads are neighbours.
constexpr int kAnyGroupHeld = 2;
using AnyGroup = FixedRow<kPart, kAnyGroupHeld>;

// With kAddRmsNorm, this follows the kernel below, which has written `total` and `rstd`.
template <class T, Producer P, class R>
__global__ void __launch_bounds__(kMaxThreads) quantize_kernel(const Quantizer<T, P> op) {
  vendor::wait_for_earlier_kernels();
  const i64 index = row_index();
  const Group group = op.layout.group(index);
  const i64 row = P == kAddRmsNorm ? op.layout.by_row.divide(index) : 0;
  const T* const x = P == kAddRmsNorm ? op.total + group.element : op.start(op.x, index, group);
  const T* const up = P == kSwiglu ? op.start(op.other, index, group) : nullptr;
  const R columns(index < op.layout.groups() ? group.size : 0, x);
  struct Inputs {
    Raw<T> x, up;
  };
  const auto each = hold(
      columns,
      [&](auto at) {
        Inputs in;
        in.x = load(x + at.column, at.aligned());
        if (P == kSwiglu) in.up = load(up + at.column, at);
        return in;
      },
      [&](auto at, const Inputs& in) {
        if constexpr (P == kAddRmsNorm) {
          const i64 column = group.element - row * op.layout.width + at.column;
          return normalized(in.x, op.rstd[row], op.weight, column, at);
        } else if constexpr (P == kSwiglu) {
          Floats y = unpack(in.x);
          const Floats factor = unpack(in.up);
          for_chunk([&](int j) { y[j] = silu(y[j]) * factor[j]; });
          return pack<T>(y);
        } else {
          return in.x;
        }
      });

  float extremes[2] = {-infinity(), -infinity()};
  if (op.is_symmetric()) {
    Reach reach;
    each([&](auto, const Raw<T>& raw) { reach.widen(raw); });
    float largest[1] = {reach.value<T>()};
    reduce_max(largest);
    extremes[0] = extremes[1] = largest[0];
  } else {
    each([&](auto at, const Raw<T>& raw) { widen_range(extremes, at, unpack(afresh(raw, at))); });
    reduce_max(extremes);
  }

  const Encoder encoder(-extremes[0], extremes[1], op.layout, op.is_symmetric());
  if (threadIdx.x == 0 && columns.width > 0) {
    op.scale[index] = encoder.scale;
    if (!op.is_symmetric()) op.offset[index] = encoder.offset;
  }
  each([&](auto at, const Raw<T>& raw) {
    u8* data = op.data + group.byte + op.layout.bytes(at.column);
    encode(op, encoder, unpack(raw), data, at, op.layout.random_block(index, at.column));
  });
}

// With kWhole this does it all, for groups that are a whole row or lie in neighbouring threads of a
// warp. With kPart it stops at `total` and `rstd`.
template <class T, Fit F>
__global__ void __launch_bounds__(kMaxThreads) add_rms_norm_kernel(const AddRmsNormQuantize<T> op) {
  vendor::wait_for_earlier_kernels();
  using At = Place<F>;
  const Layout& layout = op.layout;
  const i64 index = row_index(), start = index * layout.width;
  const FixedRow<F, kHeld<T>> row(index < layout.rows ? layout.width : 0);
  const auto each = hold_total(row, op.x[index], op.other[index], op.total + start);

  float squares[1] = {0.f};
  each([&](At, const Raw<T>& raw) {
    const Floats x = unpack(afresh(raw));
    for_chunk([&](int j) { squares[0] = fmaf(x[j], x[j], squares[0]); });
  });
  reduce_sum(squares);
  const float rstd = inverse_rms(op, squares[0]);

  if constexpr (F != kWhole) {
    if (threadIdx.x == 0 && row.width > 0) op.rstd[index] = rstd;
  } else {
    Raw<T> y[kHeld<T>];
    float reach[kHeld<T>] = {};
    each([&](At at, const Raw<T>& raw) {
      y[at.slot] = normalized(raw, rstd, op.weight, at.column, at);
      Reach of_chunk;
      of_chunk.widen(y[at.slot]);
      reach[at.slot] = of_chunk.value<T>();
    });
    const int size = int(layout.group_size), is_row = layout.groups_per_row == 1;
    if (is_row) {
      float largest[1] = {0.f};
      for (float value : reach) largest[0] = at_least(value, largest[0]);
      reduce_max(largest);
      for (float& value : reach) value = largest[0];
    } else {
      reduce_lanes(reach, size / kChunk, Larger{});
    }
    row.each_held([&](At at) {
      const Encoder encoder(-reach[at.slot], reach[at.slot], layout, true);
      const int column = int(at.column), group = is_row ? 0 : column >> (31 - __clz(size));
      if (column == group * size) op.scale[index * layout.groups_per_row + group] = encoder.scale;
      encode(op, encoder, unpack(y[at.slot]), op.data + layout.bytes(start + column), at, 0);
    });
  }
}

}  // namespace dsops::gpu
