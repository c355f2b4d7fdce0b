// What a kernel needs of NVIDIA's tensor cores, from arch 8.0 on. T is fp16 or bf16.
#pragma once

#include "gpu/vendor.cuh"

#if __CUDA_ARCH__ >= 800
#define DSOPS_HAS_TENSOR_CORES

namespace dsops::vendor {

// A warp's c[16 x 8] += a[16 x 16] b[16 x 8]. PTX's mma.m16n8k16 says which lane holds what.
DSOPS_DEVICE void multiply_tiles(fp16, float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

DSOPS_DEVICE void multiply_tiles(bf16, float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// a * b + c, for the two halves of each word.
DSOPS_DEVICE u32 fma_pairs(fp16, u32 a, u32 b, u32 c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

DSOPS_DEVICE u32 fma_pairs(bf16, u32 a, u32 b, u32 c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// (a & mask) ^ flip in one instruction. With two constants, nvcc takes two.
DSOPS_DEVICE u32 mask_and_flip(u32 a, u32 mask, u32 flip) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(a) : "r"(mask), "r"(flip));
  return a;
}

// Each nibble of `picks` names a byte of the result: 0 to 3 from a, and 4 to 7 from b.
DSOPS_DEVICE u32 pick_bytes(u32 a, u32 b, u32 picks) { return __byte_perm(a, b, picks); }

// The same value, which the compiler must now keep in a register, and not work out anew in a loop.
DSOPS_DEVICE int kept(int x) { return __shfl_sync(0xffffffffu, x, threadIdx.x % kWarp); }

template <class T>
DSOPS_DEVICE const T* kept(const T* p) {
  return reinterpret_cast<const T*>(u64(u32(kept(int(u64(p) >> 32)))) << 32 |
                                    u32(kept(int(u64(p)))));
}

// As much as the launch asked for.
DSOPS_DEVICE void* shared_memory() {
  extern __shared__ __align__(16) u8 bytes[];
  return bytes;
}

// Starts to copy 16 bytes to shared memory, or if they do not exist, to write zeros.
DSOPS_DEVICE void start_copy(void* to, const void* from, bool exists) {
  asm volatile(
      "cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(u32(__cvta_generic_to_shared(to))),
      "l"(from), "r"(exists ? 16 : 0)
      : "memory");
}

DSOPS_DEVICE void start_copy(float* to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(u32(__cvta_generic_to_shared(to))),
               "l"(from)
               : "memory");
}

DSOPS_DEVICE void end_batch_of_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the last so many batches, or for all but two if that is fewer.
DSOPS_DEVICE void finish_copies(int pending) {
  if (pending == 0) asm volatile("cp.async.wait_group 0;" ::: "memory");
  if (pending == 1) asm volatile("cp.async.wait_group 1;" ::: "memory");
  asm volatile("cp.async.wait_group 2;" ::: "memory");
}

}  // namespace dsops::vendor

#endif
