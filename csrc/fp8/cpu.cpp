#include "cpu/parallel.h"
#include "fp8/exports.h"

namespace dsops {
using namespace cpu;

static inline float rounded_to_bf16(float x) { return from_bits(round_to_bf16(x) << 16); }

static inline void encode_row(const float* x, i64 width, const Fp8Rows& rows, i64 row) {
  const float reach = largest(width, [=](i64 i) { return at_most(magnitude(x[i]), infinity()); });
  const Encoder encoder = fp8_encoder(reach);
  rows.scale[row] = encoder.scale;
  u8* const codes = rows.codes + row * width;
#pragma omp simd
  for (i64 i = 0; i < width; ++i) codes[i] = u8(to_fp8(encoder.steps(x[i])));
}

void run(const Fp8GateBackward& op, const Call& call) {
  const i64 n = op.width;
  parallel(call, {op.rows, n, 2, 2 * n}, [&](auto, Task task) {
    float *const y = task.buffer(0), *const gradients = task.buffer(1);
    for (i64 row = task.begin; row < task.end; ++row) {
      const bf16 *const gate = op.gate + row * n, *const up = op.up + row * n;
      const bf16* const dy = op.dy + row * n;
      const auto compute = [=](Activation known) {
#pragma omp simd
        for (i64 i = 0; i < n; ++i) {
          const auto results =
              gated_gradient(known, to_float(gate[i]), to_float(up[i]), to_float(dy[i]));
          y[i] = rounded_to_bf16(results.y);
          gradients[i] = rounded_to_bf16(results.dgate);
          gradients[n + i] = rounded_to_bf16(results.dup);
        }
      };
      if (op.activation == kSilu) {
        compute(kSilu);
      } else if (op.activation == kGeluTanh) {
        compute(kGeluTanh);
      } else {
        compute(kGeluErf);
      }
      encode_row(y, n, op.y, row);
      encode_row(gradients, 2 * n, op.gradients, row);
    }
  });
}

template <class Isa>
static const float* widen_row(Isa isa, const Fp8Transpose& op, i64 row, float* buffer) {
  if (op.source == op.kFp32) return op.row_at<float>(row);
  if (op.source == op.kBf16) return widen(isa, op.row_at<bf16>(row), buffer, op.width);
  const u8* const codes = op.row_at<u8>(row);
#pragma omp simd
  for (i64 i = 0; i < op.width; ++i) buffer[i] = from_fp8(codes[i]);
  return buffer;
}

void run(const Fp8Transpose& op, const Call& call) {
  const float top = largest(op.rows, [&](i64 row) { return op.row_scale(row); });
  std::fill_n(op.result.scale, op.width, top);
  const i64 n = op.width, new_width = op.padded_rows();
  // An item is a band of rows, whose codes a thread collects before it turns them.
  constexpr int kBand = kFp8Multiple;
  parallel(call, {new_width / kBand, kBand * n, 2, kBand * n / 4}, [&](auto isa, Task task) {
    u8* const band = reinterpret_cast<u8*>(task.buffer(1));
    for (i64 first = task.begin * kBand; first < task.end * kBand; first += kBand) {
      const i64 count = lesser<i64>(kBand, op.rows - first);
      for (i64 i = 0; i < count; ++i) {
        const float* const x = widen_row(isa, op, first + i, task.buffer(0));
        const float factor = top == 0.f ? 0.f : op.row_weight(first + i) / top;
#pragma omp simd
        for (i64 j = 0; j < n; ++j) band[i * n + j] = u8(to_fp8(x[j] * factor));
      }
      std::fill(band + count * n, band + kBand * n, 0);
      for (i64 j = 0; j < n; ++j) {
        for (i64 i = 0; i < kBand; ++i)
          op.result.codes[j * new_width + first + i] = band[i * n + j];
      }
    }
  });
}

}  // namespace dsops
