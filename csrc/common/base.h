// Types that every layer shares. This header and all device code include no host header, so that
// NVRTC can compile them.
#pragma once

#if defined(__CUDACC__)
#define DSOPS_FN __host__ __device__ __forceinline__
#elif defined(__HIP__)
#define DSOPS_FN __attribute__((host, device, always_inline)) inline
#else
#define DSOPS_FN inline
#endif

namespace dsops {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

// Storage only. Arithmetic is in fp32, so every arch has every dtype.
struct fp16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};

// Where a kernel runs.
struct Call {
  int device;   // GPU only
  u64 stream;   // GPU only
  int threads;  // CPU only
};

template <class I>
DSOPS_FN constexpr I lesser(I a, I b) {
  return a < b ? a : b;
}

DSOPS_FN i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }

}  // namespace dsops
