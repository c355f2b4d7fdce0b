// Clusters of blocks, and values sent between them. Where there are none, a cluster is one block.
#pragma once

#include "gpu/vendor.cuh"

namespace dsops::vendor {

struct alignas(16) Letter {
  float value[4];
};

#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1203

#define DSOPS_REGISTER(function, name)            \
  DSOPS_DEVICE u32 function() {                   \
    u32 value;                                    \
    asm("mov.u32 %0, %%" name ";" : "=r"(value)); \
    return value;                                 \
  }
DSOPS_REGISTER(cluster_size, "cluster_nctarank")
DSOPS_REGISTER(cluster_rank, "cluster_ctarank")
DSOPS_REGISTER(cluster_index, "clusterid.x")
DSOPS_REGISTER(cluster_count, "nclusterid.x")

DSOPS_DEVICE u32 shared_address(const void* p) { return u32(__cvta_generic_to_shared(p)); }

// Starts to fetch into L2 the aligned pieces of 16 bytes that lie between two addresses.
DSOPS_DEVICE void prefetch_range(const void* start, const void* end) {
  const i64 first = (i64(start) + 15) & -16, bytes = (i64(end) & -16) - first;
  if (bytes <= 0) return;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(u32(bytes)));
}

// One thread opens both, as compute-sanitizer loses track of barriers that two lanes open at once.
DSOPS_DEVICE void open_mail(u64 (&arrivals)[2]) {
  for (int i = 0; threadIdx.x == 0 && i < 2; ++i) {
    asm volatile(
        "mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(
            shared_address(arrivals + i))
        : "memory");
  }
  __syncwarp();
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

// Puts each block's letter in every block's tray, and waits until this one's is full. A barrier of
// the cluster would also wait for all stores to global memory, so the letters count themselves.
DSOPS_DEVICE void exchange_mail(Letter own, Letter* tray, u64 (&arrivals)[2], int round) {
  __syncwarp();
  if (round == 0)
    asm volatile("barrier.cluster.wait.aligned;" ::: "memory");  // every block's is open
  const u32 counter = shared_address(arrivals + (round & 1));
  if (threadIdx.x == 0) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(counter),
                 "r"(cluster_size() * u32(sizeof own))
                 : "memory");
  }
  if (threadIdx.x < cluster_size()) {
    asm volatile(
        "{.reg .u32 to, counter;"
        " mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 counter, %1, %2;"
        " st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
        " [to], {%3, %4, %5, %6}, [counter];}" ::"r"(shared_address(tray + cluster_rank())),
        "r"(counter), "r"(threadIdx.x), "f"(own.value[0]), "f"(own.value[1]), "f"(own.value[2]),
        "f"(own.value[3])
        : "memory");
  }
  for (u32 is_full = 0; !is_full;) {
    asm volatile(
        "{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, "
        "p;}"
        : "=r"(is_full)
        : "r"(counter), "r"(round >> 1 & 1)
        : "memory");
  }
}

#else

DSOPS_DEVICE u32 cluster_size() { return 1; }
DSOPS_DEVICE u32 cluster_rank() { return 0; }
DSOPS_DEVICE u32 cluster_index() { return blockIdx.x; }
DSOPS_DEVICE u32 cluster_count() { return gridDim.x; }
DSOPS_DEVICE void prefetch_range(const void*, const void*) {}
DSOPS_DEVICE void open_mail(u64 (&)[2]) {}
DSOPS_DEVICE void exchange_mail(Letter, Letter*, u64 (&)[2], int) {}

#endif

}  // namespace dsops::vendor
