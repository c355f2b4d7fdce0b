// Turns the named arguments of a call into an op's fields, and refuses what does not fit.
#pragma once

#include <initializer_list>

#include "common/rows.h"
#pragma GCC visibility push(default)
#include "dsops.h"
#pragma GCC visibility pop

namespace dsops {

enum Need { kRequired, kOptional };
using Dtypes = std::initializer_list<dsops_dtype>;

[[noreturn, gnu::format(printf, 1, 2)]] void refuse(const char* format, ...);

Divisor divisor(i64 by);
i64 elements(const dsops_view&);
i64 stride(const dsops_view&, int dim);
inline i64 width_of(const dsops_view& view) { return view.ndim ? view.shape[view.ndim - 1] : 1; }

// The rows of `view`, broadcast to the leading dimensions of `over`.
Strides broadcast(const char* name, const dsops_view& view, const dsops_view& over);

class Args {
 public:
  // `first` names the array that sets the op's dtype and its rows.
  Args(const dsops_arg* given, int count, dsops_stream stream, const char* first);

  const dsops_view& first() const { return *first_; }
  i64 rows() const { return rows_; }
  i64 width() const { return width_of(*first_); }

  // Null if it is optional and absent.
  const dsops_view* view(const char* name, Dtypes, Need = kRequired);
  // A dense array of so many elements.
  void* dense(const char* name, Dtypes, i64 count, Need = kRequired);
  double number(const char* name, double absent, double low, double high);
  i64 integer(const char* name, i64 absent, i64 low, i64 high);
  bool flag(const char* name, bool absent = false) { return integer(name, absent, 0, 1); }

  // An optional dense array, in fp32 or the op's dtype.
  Table table(const char* name, i64 count);
  Table per_column(const char* name) { return table(name, width()); }
  const u64* seed() { return static_cast<u64*>(dense("seed", {DSOPS_INT64}, 1, kOptional)); }

  // These two have the shape and the dtype of the first array.
  template <class T>
  Rows<T> input(const char* name, Need need = kRequired) {
    const dsops_view* found = like_first(name, need);
    if (!found) return {};
    return {static_cast<const T*>(found->data), broadcast(name, *found, *first_)};
  }
  template <class T>
  T* output(const char* name, Need need = kRequired) {
    return static_cast<T*>(dense(name, {first_->dtype}, rows() * width(), need));
  }

  template <class Op>
  void launch(const Op& op, bool is_empty) const {
    refuse_unread();
    if (!is_empty) run(op, call_);
  }
  template <class Op>
  void launch(const Op& op) const {
    launch(op, rows() == 0 || width() == 0);
  }

 private:
  const dsops_arg* find(const char* name);
  const dsops_view* like_first(const char* name, Need);
  void refuse_unread() const;

  const dsops_arg* given_;
  int count_;
  u64 read_ = 0;  // a bit for each argument
  const dsops_view* first_;
  i64 rows_ = 1;
  Call call_;
};

// An op of the library. Making one enters it in the list that dsops_BACKEND_run searches.
struct Export {
  using Function = void (*)(Args&);
  Export(const char* name, const char* first, Function fp32, Function fp16, Function bf16);

  const char *name, *first;
  Function by_dtype[3];
  const Export* next;
};

// Starts the body of an op, a function of `args` for the dtype T of the array named `first`.
// The three symbols let a package's tests see every op and dtype. They are not for callers.
#define DSOPS_EXPORT(op, first)                                                     \
  template <class T>                                                                \
  static void read_##op(Args&);                                                     \
  DSOPS_SYMBOL dsops_##op##_fp32(Args& args) { read_##op<float>(args); }            \
  DSOPS_SYMBOL dsops_##op##_fp16(Args& args) { read_##op<fp16>(args); }             \
  DSOPS_SYMBOL dsops_##op##_bf16(Args& args) { read_##op<bf16>(args); }             \
  static const Export export_##op(#op, first, dsops_##op##_fp32, dsops_##op##_fp16, \
                                  dsops_##op##_bf16);                               \
  template <class T>                                                                \
  static void read_##op(Args& args)
#define DSOPS_SYMBOL extern "C" __attribute__((visibility("default"))) void

}  // namespace dsops
