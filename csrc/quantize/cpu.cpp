#include <functional>

#include "common/random.h"
#include "cpu/parallel.h"
#include "pointwise/activations.h"
#include "quantize/exports.h"

namespace dsops {
using namespace cpu;

// Floats as integers in the same order, with NaNs beyond the infinities; its own inverse. Integer
// minima and maxima vectorise without relaxing how NaN behaves.
static inline int ordered(int bits) { return bits ^ (bits >> 31 & 0x7fffffff); }

static inline Encoder encoder_for(const float* x, i64 n, const Layout& layout, bool symmetric) {
  if (symmetric) {
    int top = 0;
    for (i64 i = 0; i < n; ++i) top = std::max(top, int(to_bits(x[i]) & 0x7fffffff));
    const float reach = at_most(from_bits(top), infinity());
    return Encoder(-reach, reach, layout, true);
  }
  int low = ordered(to_bits(x[0])), high = low;
  for (i64 i = 0; i < n; ++i) {
    low = std::min(low, ordered(to_bits(x[i])));
    high = std::max(high, ordered(to_bits(x[i])));
  }
  const float least = from_bits(ordered(low)), most = from_bits(ordered(high));
  const bool finite = least > -infinity() && most < infinity();
  return Encoder(least, finite ? most : infinity(), layout, false);
}

// Writes code(i) for i < n.
template <class F>
static void write_codes(u8* data, i64 n, int bits, F code) {
  if (bits == 8) {
#pragma omp simd
    for (i64 i = 0; i < n; ++i) data[i] = u8(code(i));
    return;
  }
#pragma omp simd
  for (i64 i = 0; i < n / 2; ++i) data[i] = u8((code(2 * i) & 15) | code(2 * i + 1) << 4);
  if (n % 2) data[n / 2] = code(n - 1) & 15;
}

// `noise` has room for seven more than the group.
template <class Op>
static void encode(const Op& op, i64 index, const Group& group, const float* x, float* noise) {
  const Layout& layout = op.layout;
  const Encoder encoder = encoder_for(x, group.size, layout, op.is_symmetric());
  op.scale[index] = encoder.scale;
  if (!op.is_symmetric()) op.offset[index] = encoder.offset;
  const auto emit = [&](int bits, auto code) {
    write_codes(op.data + group.byte, group.size, bits, code);
  };
  if (!op.is_stochastic()) {
    if (layout.floating) return emit(8, [=](i64 i) { return to_fp8(encoder.quotient(x[i])); });
    if (op.is_symmetric()) {
      return emit(layout.bits, [=](i64 i) { return encoder.symmetric_code(x[i]); });
    }
    return emit(layout.bits, [=](i64 i) { return encoder.round(encoder.steps(x[i])); });
  }
  for (i64 column = 0; column < group.size; column += 8) {
    u32 words[4];
    philox(*op.seed, layout.random_block(index, column), words);
    for (int j = 0; j < 8; ++j) noise[column + j] = dither(words[j / 2] >> (j % 2 * 16));
  }
  if (layout.floating) {
    return emit(8, [=](i64 i) { return to_fp8(snap_to_fp8(encoder.quotient(x[i]), noise[i])); });
  }
  emit(layout.bits, [=](i64 i) { return encoder.round(encoder.steps(x[i]) + noise[i]); });
}

// f(i) for i < n, rounded to T. It takes two of the task's buffers.
template <class T, class Isa, class F>
static const float* rounded(Isa isa, Task task, i64 n, F f) {
  T* stored = reinterpret_cast<T*>(task.buffer(1));
  write(isa, stored, task.buffer(0), n, f);
  return widen(isa, stored, task.buffer(0), n);
}

template <class T, Producer P>
void run(const Quantizer<T, P>& op, const Call& call) {
  const Layout layout = op.layout;
  if constexpr (P == kAddRmsNorm) {
    parallel(call, {layout.rows, layout.width, 4, layout.width}, [&](auto isa, Task task) {
      const i64 n = layout.width;
      const float* weight = widen_or<T>(isa, op.weight, task.buffer(3), n, 1.f);
      for (i64 row = task.begin; row < task.end; ++row) {
        const float* x = widen(isa, op.x[row], task.buffer(0), n);
        const float* residual = widen(isa, op.other[row], task.buffer(2), n);
        write(isa, op.total + row * n, task.buffer(2), n,
              [=](i64 i) { return x[i] + residual[i]; });
        x = widen(isa, op.total + row * n, task.buffer(2), n);
        const float rstd = inverse_rms(op, sum(n, [=](i64 i) { return x[i] * x[i]; }));
        const float* y = rounded<T>(isa, task, n, [=](i64 i) { return x[i] * rstd * weight[i]; });
        for (i64 index = row * layout.groups_per_row; index < (row + 1) * layout.groups_per_row;
             ++index) {
          const Group group = layout.group(index);
          encode(op, index, group, y + (group.element - row * n), nullptr);
        }
      }
    });
  } else {
    const Work work{layout.groups(), layout.group_size, 3, layout.group_size + 7};
    parallel(call, work, [&](auto isa, Task task) {
      for (i64 index = task.begin; index < task.end; ++index) {
        const Group group = layout.group(index);
        const float* x = widen(isa, op.start(op.x, index, group), task.buffer(0), group.size);
        if constexpr (P == kSwiglu) {
          const float* up =
              widen(isa, op.start(op.other, index, group), task.buffer(2), group.size);
          x = rounded<T>(isa, task, group.size, [=](i64 i) { return silu(x[i]) * up[i]; });
        }
        encode(op, index, group, x, task.buffer(2));
      }
    });
  }
}

// The search is large, so it is compiled once, and each dtype only supplies a function that widens.
using WidenGroup = std::function<const float*(i64 index, const Group&, float* buffer)>;

static void search(const Search<float>& op, const WidenGroup& widen_group, const Call& call) {
  const Layout layout = op.layout;
  const Work work{layout.groups(), kRanges * layout.group_size, 1, layout.group_size};
  parallel(call, work, [&](auto, Task task) {
    for (i64 index = task.begin; index < task.end; ++index) {
      const Group group = layout.group(index);
      const float* x = widen_group(index, group, task.buffer(0));
      const float* importance =
          op.importance.data ? layout.start(op.importance, index, group) : nullptr;
      search_group(op, index, [=](i64 i) { return x[i]; }, importance);
    }
  });
}

template <class T>
void run(const Search<T>& op, const Call& call) {
  const auto widen_group = [&](i64 index, const Group& group, float* buffer) {
    return widen(Baseline{}, op.layout.start(op.x, index, group), buffer, group.size);
  };
  search({{}, op.importance, op.data, op.scale, op.offset, op.layout}, widen_group, call);
}

template <class T>
void run(const Dequantize<T>& op, const Call& call) {
  const Layout layout = op.layout;
  parallel(call, {layout.groups(), layout.group_size, 1, layout.group_size},
           [&](auto isa, Task task) {
             for (i64 index = task.begin; index < task.end; ++index) {
               const Group group = layout.group(index);
               const i64 n = group.size;
               const u8* data = op.data + group.byte;
               const float scale = op.scale[index], offset = op.offset ? op.offset[index] : 0.f;
               float* x = staging(op.x + group.element, task.buffer(0));
               if (layout.floating) {
#pragma omp simd
                 for (i64 i = 0; i < n; ++i) x[i] = from_fp8(data[i]) * scale;
               } else if (layout.bits == 8) {
#pragma omp simd
                 for (i64 i = 0; i < n; ++i) x[i] = decode<8>(data[i], scale, offset);
               } else {
#pragma omp simd
                 for (i64 i = 0; i < n / 2; ++i) {
                   x[2 * i] = decode<4>(data[i], scale, offset);
                   x[2 * i + 1] = decode<4>(data[i] >> 4, scale, offset);
                 }
                 if (n % 2) x[n - 1] = decode<4>(data[n / 2], scale, offset);
               }
               narrow(isa, x, op.x + group.element, n);
             }
           });
}

}  // namespace dsops
