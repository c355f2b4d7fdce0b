// All that device code needs from a GPU vendor: the same functions for AMD and for NVIDIA.
#pragma once

#if defined(__HIP__)
#include <hip/hip_runtime.h>
#endif

#include "common/base.h"

#define DSOPS_DEVICE __device__ __forceinline__
#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
#define DSOPS_DEVICE_PASS
#endif
#if __CUDA_ARCH__ >= 800
#define DSOPS_HAS_PACK_BF16
#endif
#if __CUDA_ARCH__ >= 900 || \
    (__CUDA_ARCH__ >= 890 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201)
#define DSOPS_HAS_FP8
#endif

namespace dsops::vendor {

// The threads that can shuffle with each other. A 64-wide wavefront is two such warps, so one
// launch geometry and one order of additions serve every GPU. Nothing relies on lockstep.
constexpr int kWarp = 32;

#if defined(__HIP__)

DSOPS_DEVICE void wait_for_earlier_kernels() {}
DSOPS_DEVICE void let_next_kernel_start() {}
DSOPS_DEVICE void prefetch_to_l2(const void*) {}
DSOPS_DEVICE int multiprocessors() { return 0; }
DSOPS_DEVICE void store_four(u32* to, const u32* words) {
  *reinterpret_cast<uint4*>(to) = make_uint4(words[0], words[1], words[2], words[3]);
}
DSOPS_DEVICE void forget(u32& word) { asm volatile("" : "+v"(word)); }
DSOPS_DEVICE float shuffle(float x, int lane) { return __shfl(x, lane, kWarp); }
DSOPS_DEVICE float shuffle_xor(float x, int mask) { return __shfl_xor(x, mask, kWarp); }

DSOPS_DEVICE u32 low_bytes(u32 a, u32 b, u32 c, u32 d) {
  return (a & 255) | (b & 255) << 8 | (c & 255) << 16 | d << 24;
}

DSOPS_DEVICE float multiply(float a, float b) {
  float product = a * b;
  asm("" : "+v"(product));
  return product;
}

DSOPS_DEVICE u64 wide_product(u32 a, u32 b) { return u64(a) * b; }
DSOPS_DEVICE float exp2(float x) { return exp2f(x); }
DSOPS_DEVICE float reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }

DSOPS_DEVICE void unpack_fp16(u32 pair, float& low, float& high) {
  low = float(__builtin_bit_cast(_Float16, u16(pair)));
  high = float(__builtin_bit_cast(_Float16, u16(pair >> 16)));
}

DSOPS_DEVICE u32 pack_fp16(float low, float high) {
  asm("" : "+v"(low), "+v"(high));  // or a product would be rounded once, straight to fp16
  return __builtin_bit_cast(u16, _Float16(low)) | u32(__builtin_bit_cast(u16, _Float16(high)))
                                                      << 16;
}

#else
// PTX stands in for cuda_fp16.h and cuda_bf16.h, whose contents vary with the toolkit, the arch and
// the -D__CUDA_NO_HALF* flags.

// Every kernel calls this before it touches memory, because `launch` may start it before the one
// ahead has finished.
DSOPS_DEVICE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel, if it was launched to allow that, may then start and wait for this one's end.
DSOPS_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DSOPS_DEVICE void prefetch_to_l2(const void* p) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(p));
}

DSOPS_DEVICE int multiprocessors() {
  int count;
  asm("mov.u32 %0, %%nsmid;" : "=r"(count));
  return count;
}

DSOPS_DEVICE void forget(u32& word) { asm volatile("" : "+r"(word)); }

// One instruction; from C++, nvcc makes four in some kernels.
DSOPS_DEVICE void store_four(u32* to, const u32* words) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(words[0]), "r"(words[1]),
               "r"(words[2]), "r"(words[3])
               : "memory");
}

DSOPS_DEVICE float shuffle(float x, int lane) { return __shfl_sync(0xffffffffu, x, lane); }
DSOPS_DEVICE float shuffle_xor(float x, int mask) { return __shfl_xor_sync(0xffffffffu, x, mask); }

// The low byte of each argument, the first one lowest.
DSOPS_DEVICE u32 low_bytes(u32 a, u32 b, u32 c, u32 d) {
  return __byte_perm(__byte_perm(a, b, 0x40), __byte_perm(c, d, 0x40), 0x5410);
}

// Rounded on its own, never fused into a later addition.
DSOPS_DEVICE float multiply(float a, float b) { return __fmul_rn(a, b); }

// One instruction; from C++, nvcc adds a second to carry a zero.
DSOPS_DEVICE u64 wide_product(u32 a, u32 b) {
  u64 product;
  asm("mul.wide.u32 %0, %1, %2;" : "=l"(product) : "r"(a), "r"(b));
  return product;
}

DSOPS_DEVICE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DSOPS_DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DSOPS_DEVICE void unpack_fp16(u32 pair, float& low, float& high) {
  asm("{.reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}"
      : "=f"(low), "=f"(high)
      : "r"(pair));
}

DSOPS_DEVICE u32 pack_fp16(float low, float high) {
  u32 pair;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
  asm("{.reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h};}"
      : "=r"(pair)
      : "f"(low), "f"(high));
#endif
  return pair;
}

#if defined(DSOPS_HAS_PACK_BF16)
DSOPS_DEVICE u32 pack_bf16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}
#endif

#if defined(DSOPS_HAS_FP8)
DSOPS_DEVICE u32 pack_fp8(float low, float high) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
  return pair;
}

DSOPS_DEVICE void unpack_fp8(u16 pair, float& low, float& high) {
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  unpack_fp16(halves, low, high);
}
#endif

#endif

}  // namespace dsops::vendor
