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

// Starts to copy 16 bytes to shared memory, or if they do not exist, to write zeros.
DSOPS_DEVICE void start_copy(void* to, const void* from, bool exists) {
  asm volatile(
      "{.reg .u64 to; cvta.to.shared.u64 to, %0; cp.async.cg.shared.global [to], [%1], 16, %2;}" ::
          "l"(to),
      "l"(from), "r"(exists ? 16 : 0)
      : "memory");
}

DSOPS_DEVICE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace dsops::vendor

#endif
