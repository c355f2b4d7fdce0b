#include "api/args.h"

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <stdexcept>
#include <string>

namespace dsops {

constexpr int kMostArguments = 64;
constexpr i64 kMostElements = 1ll << 60;
constexpr struct {
  const char* name;
  int bytes;
} kDtypes[] = {{"fp32", 4},  {"fp16", 2}, {"bf16", 2}, {"int8", 1},
               {"uint8", 1}, {"bool", 1}, {"int64", 8}};

void refuse(const char* format, ...) {
  char message[sizeof(dsops_status::message)];
  va_list values;
  va_start(values, format);
  std::vsnprintf(message, sizeof message, format, values);
  va_end(values);
  throw std::invalid_argument(message);
}

Divisor divisor(i64 by) {
  if (by <= 1) return {};
  const int shift = 64 - __builtin_clzll(by - 1);
  return {u64((static_cast<unsigned __int128>((1ull << shift) - by) << 64) / by) + 1, shift};
}

i64 elements(const dsops_view& view) {
  i64 count = 1;
  for (int dim = 0; dim < view.ndim; ++dim) count *= view.shape[dim];
  return count;
}

i64 stride(const dsops_view& view, int dim) {
  if (view.strides) return view.strides[dim];
  i64 step = 1;
  while (++dim < view.ndim) step *= view.shape[dim];
  return step;
}

Strides broadcast(const char* name, const dsops_view& view, const dsops_view& over) {
  if (view.ndim > over.ndim)
    refuse("%s has %d dimensions; expected at most %d", name, view.ndim, over.ndim);
  Strides strides{width_of(view)};
  if (elements(over) == 0) return strides;
  if (width_of(view) > 1 && stride(view, view.ndim - 1) != 1) {
    refuse("%s has gaps in its last dimension; expected a stride of 1", name);
  }
  i64 rows = 1, continued = 0;  // the rows so far, and the stride that would continue them
  for (int back = 2; back <= over.ndim; ++back) {
    const i64 size = over.shape[over.ndim - back];
    const i64 own = back <= view.ndim ? view.shape[view.ndim - back] : 1;
    if (own != size && own != 1)
      refuse("%s has a dimension of %lld; expected %lld or 1", name, own, size);
    if (size == 1) continue;
    const i64 step = own == 1 ? 0 : stride(view, view.ndim - back);
    if (rows == 1) {
      strides.pitch = step;
    } else if (step != continued) {
      if (strides.jumps == Strides::kMostJumps) {
        refuse("%s has over %d leading dimensions with strides of their own", name,
               Strides::kMostJumps + 1);
      }
      strides.jump[strides.jumps++] = {divisor(rows), step - continued};
    }
    rows *= size;
    continued = step * size;
  }
  return strides;
}

Args::Args(const dsops_arg* given, int count, dsops_stream stream, const char* first)
    : given_(given),
      count_(count),
      call_{stream.device, u64(stream.handle), std::max(stream.threads, 1)} {
  if (!given || count < 0 || count > kMostArguments) {
    refuse("args is null, or count is not from 0 to %d", kMostArguments);
  }
  for (int i = 0; i < count; ++i) {
    if (!given[i].name) refuse("args has no name at index %d", i);
  }
  first_ = view(first, {DSOPS_FP32, DSOPS_FP16, DSOPS_BF16});
  if (first_->ndim == 0) refuse("%s has no dimensions; expected at least one", first);
  for (int dim = 0; dim + 1 < first_->ndim; ++dim) rows_ *= first_->shape[dim];
}

const dsops_arg* Args::find(const char* name) {
  for (int i = 0; i < count_; ++i) {
    if (std::strcmp(given_[i].name, name) != 0) continue;
    read_ |= 1ull << i;
    return given_ + i;
  }
  return nullptr;
}

void Args::refuse_unread() const {
  for (int i = 0; i < count_; ++i) {
    if (!(read_ >> i & 1))
      refuse("%s is no argument of this op, or is given twice", given_[i].name);
  }
}

const dsops_view* Args::view(const char* name, Dtypes dtypes, Need need) {
  const dsops_arg* arg = find(name);
  if (!arg && need == kOptional) return nullptr;
  if (!arg || !arg->view) refuse("%s is missing; expected a view", name);
  const dsops_view& found = *arg->view;
  if (std::find(dtypes.begin(), dtypes.end(), found.dtype) == dtypes.end()) {
    std::string expected;
    for (const dsops_dtype dtype : dtypes) {
      if (expected != kDtypes[dtype].name)
        (expected += expected.empty() ? "" : " or ") += kDtypes[dtype].name;
    }
    refuse("%s has another dtype; expected %s", name, expected.c_str());
  }
  bool is_sane = found.ndim == 0 || (found.ndim > 0 && found.shape);
  i64 count = 1;
  for (int dim = 0; is_sane && dim < found.ndim; ++dim) {
    const i64 size = found.shape[dim];
    is_sane = size >= 0 && !__builtin_mul_overflow(count, std::max(size, 1ll), &count) &&
              count <= kMostElements;
  }
  if (!is_sane) refuse("%s has no shape, a negative size, or over 2^60 elements", name);
  if (elements(found) && (!found.data || u64(found.data) % kDtypes[found.dtype].bytes)) {
    refuse("%s has data that is null, or not aligned to an element", name);
  }
  return &found;
}

const dsops_view* Args::like_first(const char* name, Need need) {
  const dsops_view* found = view(name, {first_->dtype}, need);
  if (found && !std::equal(found->shape, found->shape + found->ndim, first_->shape,
                           first_->shape + first_->ndim)) {
    refuse("%s has another shape than the op's first array", name);
  }
  return found;
}

void* Args::dense(const char* name, Dtypes dtypes, i64 count, Need need) {
  const dsops_view* found = view(name, dtypes, need);
  if (!found) return nullptr;
  if (elements(*found) != count)
    refuse("%s has %lld elements; expected %lld", name, elements(*found), count);
  i64 step = 1;
  for (int dim = found->ndim - 1; count && dim >= 0; step *= found->shape[dim--]) {
    if (found->shape[dim] > 1 && stride(*found, dim) != step)
      refuse("%s has gaps; expected a dense array", name);
  }
  return found->data;
}

Table Args::table(const char* name, i64 count) {
  const void* data = dense(name, {first_->dtype, DSOPS_FP32}, count, kOptional);
  return {data, data && find(name)->view->dtype == DSOPS_FP32};
}

double Args::number(const char* name, double absent, double low, double high) {
  const dsops_arg* arg = find(name);
  if (arg && arg->view) refuse("%s is a view; expected a number", name);
  const double value = arg ? arg->number : absent;
  if (!(low <= value && value <= high))
    refuse("%s is %g; expected a number from %g to %g", name, value, low, high);
  return value;
}

i64 Args::integer(const char* name, i64 absent, i64 low, i64 high) {
  const double value = number(name, absent, low, high);
  if (value != i64(value)) refuse("%s is %g; expected a whole number", name, value);
  return i64(value);
}

}  // namespace dsops
