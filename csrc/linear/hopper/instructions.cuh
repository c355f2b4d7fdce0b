// What the kernel needs of arch 9.0a. An address in shared memory is a u32.
#pragma once

#include "gpu/cluster.cuh"
#include "gpu/matrix.cuh"
#include "linear/hopper/op.h"

namespace dsops::hopper {

struct alignas(16) Words {
  u32 word[4];
};

DSOPS_DEVICE void init_barrier(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DSOPS_DEVICE void show_barriers_to_copies() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

DSOPS_DEVICE void arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// After this arrival, the barrier also waits for copies of so many bytes.
DSOPS_DEVICE void arrive_expecting(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Waits until the barrier has left the phase of this parity.
DSOPS_DEVICE void wait(u32 barrier, u32 parity) {
  asm volatile(
      "{.reg .pred is_over; again:"
      " mbarrier.try_wait.parity.shared::cta.b64 is_over, [%0], %1; @!is_over bra again;}" ::"r"(
          barrier),
      "r"(parity)
      : "memory");
}

// Whatever part of the box lies outside the matrix is filled with zeros.
DSOPS_DEVICE void copy_box(u32 to, const TensorMap& map, int column, int row, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(barrier)
      : "memory");
}

DSOPS_DEVICE void prefetch_box(const TensorMap& map, int column, int row) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map),
               "r"(column), "r"(row));
}

DSOPS_DEVICE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// The same place in the shared memory of another block of the cluster.
DSOPS_DEVICE Words load_from_block(u32 address, u32 rank) {
  Words w;
  asm volatile(
      "{.reg .u32 there; mapa.shared::cluster.u32 there, %4, %5;"
      " ld.shared::cluster.v4.u32 {%0, %1, %2, %3}, [there];}"
      : "=r"(w.word[0]), "=r"(w.word[1]), "=r"(w.word[2]), "=r"(w.word[3])
      : "r"(address), "r"(rank));
  return w;
}

// What its block wrote before a thread raises a flag, any thread can read after waiting for that.
DSOPS_DEVICE void raise_flag(u32* flag) {
  asm volatile("st.release.gpu.global.u32 [%0], 1;" ::"l"(flag) : "memory");
}

DSOPS_DEVICE void wait_for_flag(const u32* flag) {
  asm volatile(
      "{.reg .pred is_down; .reg .u32 value; again: ld.acquire.gpu.global.u32 value, [%0];"
      " setp.eq.u32 is_down, value, 0; @is_down bra again;}" ::"l"(flag)
      : "memory");
}

// For the threads that have not ended.
DSOPS_DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

template <int Threads>
DSOPS_DEVICE void sync_first_threads() {
  asm volatile("bar.sync 1, %0;" ::"n"(Threads) : "memory");
}

template <int Registers>
DSOPS_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
DSOPS_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

// As vendor::pick_bytes, but a nibble's top bit asks for eight copies of the byte's sign.
DSOPS_DEVICE u32 pick_bytes_or_signs(u32 a, u32 b, u32 picks) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(picks));
  return a;
}

// The word's low or high half, twice. The instruction that takes this does it at no cost.
template <int Half>
DSOPS_DEVICE u32 half_twice(u32 word) {
  if (Half == 0) asm("{.reg .b16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {l, l};}" : "+r"(word));
  if (Half == 1) asm("{.reg .b16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {h, h};}" : "+r"(word));
  return word;
}

// Describes to wgmma rows of 128 bytes, as copy_box swizzles them.
DSOPS_DEVICE u64 swizzled_rows(u32 address) {
  constexpr u64 kEightRowsApart = u64(1024 / 16) << 32, kSwizzle128 = 1ull << 62;
  return (address & 0x3ffff) >> 4 | 1 << 16 | kEightRowsApart | kSwizzle128;
}

DSOPS_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DSOPS_DEVICE void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

DSOPS_DEVICE void finish_products() {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

// Keeps the compiler from moving a use of the sums past this point.
template <int Count>
DSOPS_DEVICE void pin(float (&sums)[Count]) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

#define DSOPS_FOUR(n) "+f"(d[n]), "+f"(d[n + 1]), "+f"(d[n + 2]), "+f"(d[n + 3])
#define DSOPS_EIGHT(n) DSOPS_FOUR(n), DSOPS_FOUR(n + 4)
#define DSOPS_SUMS_4 DSOPS_FOUR(0)
#define DSOPS_SUMS_8 DSOPS_EIGHT(0)
#define DSOPS_SUMS_16 DSOPS_SUMS_8, DSOPS_EIGHT(8)
#define DSOPS_SUMS_32 DSOPS_SUMS_16, DSOPS_EIGHT(16), DSOPS_EIGHT(24)
#define DSOPS_SUMS_48 DSOPS_SUMS_32, DSOPS_EIGHT(32), DSOPS_EIGHT(40)
#define DSOPS_SUMS_64 DSOPS_SUMS_48, DSOPS_EIGHT(48), DSOPS_EIGHT(56)
#define DSOPS_SUMS_72 DSOPS_SUMS_64, DSOPS_EIGHT(64)
#define DSOPS_SUMS_80 DSOPS_SUMS_72, DSOPS_EIGHT(72)
#define DSOPS_SUMS_88 DSOPS_SUMS_80, DSOPS_EIGHT(80)
#define DSOPS_SUMS_96 DSOPS_SUMS_88, DSOPS_EIGHT(88)
#define DSOPS_SUMS_104 DSOPS_SUMS_96, DSOPS_EIGHT(96)
#define DSOPS_SUMS_112 DSOPS_SUMS_104, DSOPS_EIGHT(104)
#define DSOPS_SUMS_120 DSOPS_SUMS_112, DSOPS_EIGHT(112)
#define DSOPS_SUMS_128 DSOPS_SUMS_120, DSOPS_EIGHT(120)
#define DSOPS_LIST_4 "%0,%1,%2,%3"
#define DSOPS_LIST_8 DSOPS_LIST_4 ",%4,%5,%6,%7"
#define DSOPS_LIST_16 DSOPS_LIST_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define DSOPS_LIST_32 \
  DSOPS_LIST_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define DSOPS_LIST_48 \
  DSOPS_LIST_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define DSOPS_LIST_64 \
  DSOPS_LIST_48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define DSOPS_LIST_72 DSOPS_LIST_64 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define DSOPS_LIST_80 DSOPS_LIST_72 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define DSOPS_LIST_88 DSOPS_LIST_80 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define DSOPS_LIST_96 DSOPS_LIST_88 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define DSOPS_LIST_104 DSOPS_LIST_96 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define DSOPS_LIST_112 DSOPS_LIST_104 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define DSOPS_LIST_120 DSOPS_LIST_112 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define DSOPS_LIST_128 DSOPS_LIST_120 ",%120,%121,%122,%123,%124,%125,%126,%127"
#define DSOPS_PRODUCT(T, types, n, sums, a_and_b)                                               \
  DSOPS_DEVICE void start_product(T, float (&d)[sums], const u32(&a)[4], u64 b) {               \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." types " {" DSOPS_LIST_##sums \
                 "}, " a_and_b ", 1, 1, 1, 0;"                                                  \
                 : DSOPS_SUMS_##sums                                                            \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));                         \
  }
#define DSOPS_PRODUCTS(n, sums, a_and_b)           \
  DSOPS_PRODUCT(fp16, "f16.f16", n, sums, a_and_b) \
  DSOPS_PRODUCT(bf16, "bf16.bf16", n, sums, a_and_b)

// start_product: four warps' d[64 x n] += a[64 x 16] b[16 x n]. A warp holds 16 rows of a and d, as
// for vendor::multiply_tiles, with four sums for each eight columns.
DSOPS_PRODUCTS(8, 4, "{%4,%5,%6,%7}, %8")
DSOPS_PRODUCTS(16, 8, "{%8,%9,%10,%11}, %12")
DSOPS_PRODUCTS(32, 16, "{%16,%17,%18,%19}, %20")
DSOPS_PRODUCTS(64, 32, "{%32,%33,%34,%35}, %36")
DSOPS_PRODUCTS(96, 48, "{%48,%49,%50,%51}, %52")
DSOPS_PRODUCTS(128, 64, "{%64,%65,%66,%67}, %68")
DSOPS_PRODUCTS(144, 72, "{%72,%73,%74,%75}, %76")
DSOPS_PRODUCTS(160, 80, "{%80,%81,%82,%83}, %84")
DSOPS_PRODUCTS(176, 88, "{%88,%89,%90,%91}, %92")
DSOPS_PRODUCTS(192, 96, "{%96,%97,%98,%99}, %100")
DSOPS_PRODUCTS(208, 104, "{%104,%105,%106,%107}, %108")
DSOPS_PRODUCTS(224, 112, "{%112,%113,%114,%115}, %116")
DSOPS_PRODUCTS(240, 120, "{%120,%121,%122,%123}, %124")
DSOPS_PRODUCTS(256, 128, "{%128,%129,%130,%131}, %132")

}  // namespace dsops::hopper
