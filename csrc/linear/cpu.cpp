#include <functional>

#include "cpu/parallel.h"
#include "linear/exports.h"

namespace dsops {
using namespace cpu;

constexpr i64 kLine = 16;  // floats

template <Format Q>
static inline float code(u32 word, int j) {
  if (Q == kFp8) return from_fp8(word >> 8 * j);
  constexpr int kBits = 32 / kPerWord<Q>;
  return float(int(word << (32 - kBits * (j + 1))) >> (32 - kBits));
}

// Gives each word its group's entry. It may write a line further.
static inline void spread(const float* of_group, i64 groups, i64 words_per_group, float* of_word) {
  if (words_per_group == 4) {  // the default scheme's, for which whole lines would be wasteful
#pragma omp simd
    for (i64 group = 0; group < groups; ++group) {
      for (int i = 0; i < 4; ++i) of_word[4 * group + i] = of_group[group];
    }
    return;
  }
  for (i64 group = 0; group < groups; ++group) {
    const float entry = of_group[group];
    for (i64 done = 0; done < words_per_group; done += kLine) {
      float* const line = of_word + group * words_per_group + done;
#pragma omp simd
      for (i64 i = 0; i < kLine; ++i) line[i] = entry;
    }
  }
}

template <class Isa>
static const float* widen_scales(Isa isa, Scales from, float* buffer, i64 n) {
  if (from.dtype == Scales::kFp16) return widen(isa, static_cast<fp16*>(from.data), buffer, n);
  if (from.dtype == Scales::kBf16) return widen(isa, static_cast<bf16*>(from.data), buffer, n);
  return static_cast<float*>(from.data);
}

// Each lane of a vector takes a word of codes. So x is dealt into planes, plane j holding what
// meets code j of each word, and no code ever changes lanes. `first` is the weight's row for the
// task's first feature.
template <Format Q, class Isa>
static void multiply(Isa isa, const float* x, const Weight& weight, i64 first, Task task,
                     float* y) {
  constexpr int kPer = kPerWord<Q>;
  const Layout& layout = weight.layout;
  const i64 width = layout.width, words = width / kPer, groups = layout.groups_per_row;
  const i64 pitch =
      ceil_div(words, kLine) * kLine + kLine;  // which keeps planes in other cache sets
  float *const planes = task.buffer(1), *const scale = task.buffer(2), *const sums = task.buffer(3);
  for (i64 w = 0; w < words; ++w) {
    for (int j = 0; j < kPer; ++j) planes[j * pitch + w] = x[w * kPer + j];
  }
  for (i64 group = 0; weight.offset && group < groups; ++group) {
    const float* const start = x + group * layout.group_size;
    sums[group] = sum(layout.group(group).size, [=](i64 i) { return start[i]; });
  }
  // Columns past the last whole word go one by one, as do all if a word can span two groups.
  const i64 whole_words = groups == 1 || layout.group_size % kPer == 0 ? words : 0;
  for (i64 feature = first; feature < first + task.end - task.begin; ++feature) {
    const u8* const data = weight.data + feature * layout.bytes(width);
    const float* scales =
        widen_scales(isa, weight.scale + feature * groups, task.buffer(5), groups);
    if (whole_words) spread(scales, groups, ceil_div(layout.group_size, kPer), scale);
    float total = sum(whole_words, [=](i64 w) {
      u32 word;
      std::memcpy(&word, data + 4 * w, 4);
      float even = 0.f, odd = 0.f;
#pragma GCC unroll 4
      for (int j = 0; j < kPer; j += 2) {
        even += code<Q>(word, j) * planes[j * pitch + w];
        odd += code<Q>(word, j + 1) * planes[(j + 1) * pitch + w];
      }
      return (even + odd) * scale[w];
    });
    double rest = 0;
    for (i64 column = whole_words * kPer; column < width; ++column) {
      const float value =
          Q == kInt4 ? code<Q>(data[column / 2], column % 2) : code<Q>(data[column], 0);
      rest += value * scales[column / layout.group_size] * x[column];
    }
    if (weight.offset)
      total += sum(groups, [&](i64 g) { return weight.offset[feature * groups + g] * sums[g]; });
    y[feature - first] = total + float(rest);
  }
}

// The products are large, so they are compiled once. Each dtype supplies these two functions.
struct RowsInFloat {
  std::function<const float*(i64 row, float* buffer)> read_x;
  std::function<void(i64 row, const Task&, float* y)> write_y;
};

static void multiply_rows(const Linear<float>& op, const RowsInFloat& rows, const Call& call) {
  const Layout& layout = op.layout;
  const i64 room = std::max(layout.width + 16 * kLine, op.features);
  parallel(call, {op.features, layout.width * op.rows, 7, room}, [&](auto isa, Task task) {
    const i64 n = task.end - task.begin;
    float *const y = task.buffer(4), *const up = task.buffer(6);
    for (i64 row = 0; row < op.rows; ++row) {
      std::fill_n(y, n, 0.f);
      const float* const x = rows.read_x(row, task.buffer(0));
      const i64 first = op.experts[row] * op.features + task.begin;
      const int weights = op.experts[row] == kNoExpert ? 0 : op.is_gated() ? 2 : 1;
#pragma GCC unroll 1
      for (int i = 0; i < weights; ++i) {
        float* const product = i == 0 ? y : up;
        if (layout.floating) {
          multiply<kFp8>(isa, x, op.weight(i), first, task, product);
        } else if (layout.bits == 8) {
          multiply<kInt8>(isa, x, op.weight(i), first, task, product);
        } else {
          multiply<kInt4>(isa, x, op.weight(i), first, task, product);
        }
      }
      for (i64 i = 0; op.is_gated() && i < n; ++i) y[i] = gated(op.activation, y[i], up[i]);
      rows.write_y(row, task, y);
    }
  });
}

template <class T>
void run(const Linear<T>& op, const Call& call) {
  const auto read_x = [&](i64 row, float* buffer) {
    return widen(Baseline{}, op.x[row], buffer, op.layout.width);
  };
  const auto write_y = [&](i64 row, const Task& task, float* y) {
    const i64 n = task.end - task.begin;
    if (op.bias.data) {
      const float* bias = widen_table<T>(Baseline{}, op.bias, task.begin, task.buffer(0), n);
      for (i64 i = 0; i < n; ++i) y[i] += bias[i];
    }
    narrow(Baseline{}, y, op.y + row * op.features + task.begin, n);
  };
  Linear<float> in_float{{}, op.data, op.scale, op.offset, op.layout};
  in_float.rows = op.rows;
  in_float.features = op.features;
  in_float.experts = op.experts;
  in_float.up = op.up;
  in_float.activation = op.activation;
  multiply_rows(in_float, {read_x, write_y}, call);
}

template <class T>
void run(const GatedLinear<T>& op, const Call& call) {
  const i64 n = op.width;
  parallel(call, {op.features, 2 * n * op.rows, 3, n}, [&](auto isa, Task task) {
    for (i64 row = 0; row < op.rows; ++row) {
      const float* x = widen(isa, op.x[row], task.buffer(0), n);
      for (i64 feature = task.begin; feature < task.end; ++feature) {
        const float* gate = widen(isa, op.gate + feature * n, task.buffer(1), n);
        const float* up = widen(isa, op.up + feature * n, task.buffer(2), n);
        const auto [g, u] =
            sums(n, [=](i64 i) { return gate[i] * x[i]; }, [=](i64 i) { return up[i] * x[i]; });
        const float y = gated(op.activation, g, u);
        narrow(isa, &y, op.y + row * op.features + feature, 1);
      }
    }
  });
}

}  // namespace dsops
