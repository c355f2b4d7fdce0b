#pragma once

#include "fp8/op.h"
#include "gpu/row.cuh"
#include "quantize/chunks.cuh"

namespace dsops::gpu {

constexpr int kGateHeld = 2;  // chunks of each of the three results

struct GateInputs {
  Raw<bf16> gate, up, dy;
};

struct GateResults {
  Raw<bf16> y, dgate, dup;
};

template <Activation A>
DSOPS_DEVICE GateResults gate_results(const GateInputs& in) {
  const Floats gate = unpack(afresh(in.gate)), up = unpack(afresh(in.up));
  const Floats dy = unpack(afresh(in.dy));
  Floats y, dgate, dup;
  for_chunk([&](int j) {
    const GatedGradient results = gated_gradient(A, gate[j], up[j], dy[j]);
    y[j] = results.y;
    dgate[j] = results.dgate;
    dup[j] = results.dup;
  });
  return {pack<bf16>(y), pack<bf16>(dgate), pack<bf16>(dup)};
}

DSOPS_DEVICE void store_codes(u8* codes, const Encoder& encoder, const Raw<bf16>& raw) {
  Floats x = unpack(raw);
  for_chunk([&](int j) { x[j] = encoder.steps(x[j]); });
  store(codes, Span<kWhole>{}, pack_fp8(x));
}

__global__ void __launch_bounds__(kMaxThreads) fp8_gate_backward_kernel(const Fp8GateBackward op) {
  vendor::wait_for_earlier_kernels();
  const i64 index = row_index(), start = index * op.width;
  const Row<kWhole, kGateHeld, 1> row(index < op.rows ? op.width : 0);
  const auto each = hold(
      row,
      [&](auto at) {
        const i64 element = start + at.column;
        return GateInputs{load(op.gate + element, at), load(op.up + element, at),
                          load(op.dy + element, at)};
      },
      [&](auto, const GateInputs& in) {
        if (op.activation == kSilu) return gate_results<kSilu>(in);
        return op.activation == kGeluErf ? gate_results<kGeluErf>(in) : gate_results<kGeluTanh>(in);
      });

  Reach of_y, of_gradients;
  each([&](auto, const GateResults& results) {
    of_y.widen(results.y);
    of_gradients.widen(results.dgate);
    of_gradients.widen(results.dup);
  });
  float reach[2] = {of_y.value<bf16>(), of_gradients.value<bf16>()};
  reduce_max(reach);

  const Encoder for_y = fp8_encoder(reach[0]), for_gradients = fp8_encoder(reach[1]);
  if (threadIdx.x == 0 && row.width > 0) {
    op.y.scale[index] = for_y.scale;
    op.gradients.scale[index] = for_gradients.scale;
  }
  each([&](auto at, const GateResults& results) {
    store_codes(op.y.codes + start + at.column, for_y, results.y);
    u8* const codes = op.gradients.codes + 2 * start + at.column;
    store_codes(codes, for_gradients, results.dgate);
    store_codes(codes + op.width, for_gradients, results.dup);
  });
}

}  // namespace dsops::gpu
