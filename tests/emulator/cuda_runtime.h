// As much of CUDA as the kernels use, on one CPU thread. Each GPU thread is a fiber, which runs
// until it waits at a barrier or a shuffle. This tests indexing and arithmetic, not memory order.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <mutex>
#include <vector>

#define __CUDACC__
#define CUDART_VERSION 13000
#define __host__
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

struct dim3 {
  unsigned x, y;
  dim3(unsigned x = 1, unsigned y = 1) : x(x), y(y) {}
};
inline dim3 threadIdx, blockIdx, blockDim, gridDim;

template <class To, class From>
To as(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}
inline unsigned __float_as_uint(float x) { return as<unsigned>(x); }
inline float __uint_as_float(unsigned x) { return as<float>(x); }
inline float rsqrtf(float x) { return 1.f / std::sqrt(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline unsigned max(unsigned a, unsigned b) { return a > b ? a : b; }
inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return __uint128_t(a) * b >> 64; }

namespace emulator {

constexpr int kMostInBlock = 1024, kMostThreads = 8 * kMostInBlock, kStackWords = 8192;

struct Barrier {
  int living, waiting, passed;

  void release_if_full() {
    if (waiting && waiting == living) waiting = 0, ++passed;
  }
};

alignas(16) inline void* stacks[kMostThreads][kStackWords];
inline void *suspended[kMostThreads], *scheduler;
inline Barrier cluster, blocks[kMostThreads / kMostInBlock], warps[kMostThreads / 32];
inline int thread, team;  // `thread` counts through the cluster, as if its blocks were full
inline bool has_moved;
inline std::function<void()> body;
inline std::vector<char> shared_bytes;
inline std::mutex one_launch;

// Saves x86-64's preserved registers and stack at *from, and resumes what was saved at `to`.
[[gnu::naked, gnu::noipa]] inline void swap(void** from, void* to) {
  asm("push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15;"
      "mov %rsp, (%rdi); mov %rsi, %rsp;"
      "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx; ret");
}

inline void wait(Barrier& barrier) {
  const int passed = barrier.passed;
  ++barrier.waiting;
  barrier.release_if_full();
  has_moved = true;
  while (barrier.passed == passed) swap(&suspended[thread], scheduler);
}

// The values of the warp's lanes.
template <class T>
const T* gather(T own) {
  static T lanes[2][kMostThreads];
  Barrier& warp = warps[thread / 32];
  T* const of_warp = lanes[warp.passed & 1] + thread / 32 * 32;
  of_warp[thread % 32] = own;
  wait(warp);
  return of_warp;
}

inline float shuffle(float x, int lane) { return gather(x)[lane]; }

inline void start() {
  body();
  for (Barrier* barrier : {&cluster, &blocks[thread / kMostInBlock], &warps[thread / 32]})
    --barrier->living, barrier->release_if_full();
  has_moved = true;
  suspended[thread] = nullptr;
  void* never_resumed;
  swap(&never_resumed, scheduler);
}

// Runs until it ends or waits for its cluster, when it has nothing in shared memory that it needs.
inline bool advance_block(int rank, int threads) {
  for (bool has_ever_moved = false;; has_ever_moved = true) {
    has_moved = false;
    for (int t = 0; t < threads; ++t) {
      thread = rank * kMostInBlock + t;
      threadIdx = dim3(t % blockDim.x, t / blockDim.x);
      if (suspended[thread]) swap(&scheduler, suspended[thread]);
    }
    if (!has_moved) return has_ever_moved;
  }
}

inline void run_cluster(unsigned first_block, int threads) {
  cluster = {team * threads};
  for (int rank = 0; rank < team; ++rank) {
    blocks[rank] = {threads};
    for (int t = rank * kMostInBlock; t < rank * kMostInBlock + threads; ++t) {
      warps[t / 32] = {t % 32 + 1};
      stacks[t][kStackWords - 2] = reinterpret_cast<void*>(start);
      suspended[t] = &stacks[t][kStackWords - 8];
    }
  }
  while (cluster.living) {
    bool any_moved = false;
    for (int rank = 0; rank < team; ++rank) {
      blockIdx.x = first_block + rank;
      any_moved |= advance_block(rank, threads);
    }
    if (!any_moved) std::fputs("threads wait at different barriers\n", stderr), std::abort();
  }
}

template <class Op>
int launch(void (*kernel)(Op), const Op& op, dim3 grid, dim3 size, int shared,
           int blocks_in_cluster = 1) {
  const std::lock_guard<std::mutex> lock(one_launch);
  if (!grid.x || size.x * size.y - 1 >= kMostInBlock || sizeof op > 4096) return 1;
  if (grid.x % blocks_in_cluster) return 1;
  gridDim = grid, blockDim = size, team = blocks_in_cluster;
  shared_bytes.assign(shared, -1);
  body = [&] { kernel(op); };
  for (unsigned first = 0; first < grid.x; first += team) run_cluster(first, size.x * size.y);
  return 0;
}

}  // namespace emulator

inline void __syncthreads() {
  emulator::wait(emulator::blocks[emulator::thread / emulator::kMostInBlock]);
}

using cudaError_t = int;
using cudaStream_t = void*;
constexpr int cudaSuccess = 0;
inline int cudaGetLastError() { return 0; }
inline int cudaGetDevice(int* device) { return *device = 0; }
inline int cudaSetDevice(int) { return 0; }
inline const char* cudaGetErrorName(int) { return "cudaErrorInvalidConfiguration"; }
inline const char* cudaGetErrorString(int) { return "no GPU has such a grid"; }
inline int cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, 0; }

struct cudaFuncAttributes {
  int ptxVersion = std::atoi(std::getenv("EMULATED_ARCH"));
};
enum { cudaLaunchAttributeProgrammaticStreamSerialization, cudaLaunchAttributeClusterDimension };
struct cudaLaunchAttribute {
  int id;
  struct {
    int programmaticStreamSerializationAllowed;
    struct {
      unsigned x, y, z;
    } clusterDim;
  } val;
};
struct cudaLaunchConfig_t {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
  cudaLaunchAttribute* ways;
  unsigned count;
};
#define cudaFuncGetAttributes(...) 0
#define cudaFuncSetAttribute(...) 0
#define cudaDeviceGetAttribute(shared_bytes, ...) (*shared_bytes = 99 * 1024, 0)
#define cudaOccupancyMaxActiveClusters(count, ...) (*count = 15, 0)
// `kernel` and `op` are the caller's, which still have their types.
#define cudaLaunchKernel(function, grid, block, arguments, shared, ...) \
  emulator::launch(kernel, op, grid, block, shared)
#define cudaLaunchKernelExC(config, ...)                                                \
  emulator::launch(kernel, op, (config)->grid, (config)->block, (config)->shared_bytes, \
                   (config)->count > 1 ? (config)->ways[1].val.clusterDim.x : 1)
