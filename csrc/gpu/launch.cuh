// The one way to launch a kernel: on the caller's device and stream, with errors checked.
#pragma once

#if defined(__HIP__)
#include <hip/hip_runtime.h>
#define DSOPS_RUNTIME(name) hip##name
#else
#include <cuda_runtime.h>
#define DSOPS_RUNTIME(name) cuda##name
#endif

#include <algorithm>
#include <atomic>
#include <stdexcept>
#include <string>

#include "gpu/row.cuh"

namespace dsops::gpu {

struct Geometry {
  i64 blocks;
  dim3 block;
  int team = 1;  // the blocks in a cluster
  int shared_bytes = 0;
};

// The message starts with the error's name, which the Python side looks up.
inline void check(DSOPS_RUNTIME(Error_t) error) {
  if (error == DSOPS_RUNTIME(Success)) return;
  (void)DSOPS_RUNTIME(GetLastError)();  // or the next launch would report it again
  throw std::runtime_error(std::string(DSOPS_RUNTIME(GetErrorName)(error)) + ": " +
                           DSOPS_RUNTIME(GetErrorString)(error));
}

// Torch's guard switches devices and back, because restoring one here would create a context on a
// GPU that the program never uses. This makes sure that our own runtime agrees with it.
inline void use_device(const Call& call) {
  int device;
  check(DSOPS_RUNTIME(GetDevice)(&device));
  if (device != call.device) check(DSOPS_RUNTIME(SetDevice)(call.device));
}

// For one block.
inline int most_shared_bytes(const Call& call) {
  int bytes = 0;
#if !defined(__HIP__)
  check(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, call.device));
#endif
  return bytes;
}

constexpr int kMostDevices = 64;  // any others get the plainest kernels

// The CUDA arch, such as 90, whose code this GPU runs for the op. It may be older than the GPU.
template <class Op>
int compiled_arch(void (*kernel)(Op), const Call& call) {
#if defined(__HIP__)
  return 0;
#else
  static std::atomic<int> archs[kMostDevices];
  if (unsigned(call.device) >= kMostDevices) return 0;
  if (!archs[call.device]) {
    use_device(call);
    cudaFuncAttributes code;
    check(cudaFuncGetAttributes(&code, kernel));
    archs[call.device] = code.ptxVersion;
  }
  return archs[call.device];
#endif
}

#if CUDART_VERSION >= 12030
// Whether kernels may form clusters, and start while the one ahead finishes, which saves the gap
// between them. Only code for 9.0 and later waits for it, and graphs record that from 12.3 on.
template <class Op>
bool has_launch_attributes(void (*kernel)(Op), const Call& call) {
  static const int driver = [](int version) { return cudaDriverGetVersion(&version), version; }(0);
  return driver >= 12030 && compiled_arch(kernel, call) >= 90;
}

inline cudaLaunchAttribute cluster_of(unsigned blocks) {
  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {blocks, 1, 1};
  return cluster;
}
#endif

// How many teams of this size the GPU can run at once with the kernel's largest blocks: 0 if it has
// no clusters. An op asks about one of its kernels.
template <class Op>
int teams_at_once(void (*kernel)(Op), i64 size, int threads, const Call& call) {
#if CUDART_VERSION >= 12030
  if (size > kMostInTeam || !has_launch_attributes(kernel, call)) return 0;
  static std::atomic<int> plus_one[kMostDevices][kMostInTeam + 1];
  std::atomic<int>& known = plus_one[call.device][size];
  if (!known) {
    use_device(call);
    cudaLaunchAttribute cluster = cluster_of(size);
    const cudaLaunchConfig_t config{dim3(size), dim3(threads), 0, nullptr, &cluster, 1};
    int count = 0;
    if (cudaOccupancyMaxActiveClusters(&count, kernel, &config)) (void)cudaGetLastError();
    known = count + 1;
  }
  return known - 1;
#else
  return 0;
#endif
}

template <class Op>
void launch(void (*kernel)(Op), Geometry geometry, Op op, const Call& call) {
#if defined(__HIP__)
  const i64 most_blocks = 0xffffffff / geometry.block.x;  // AMD counts a grid in threads
#else
  const i64 most_blocks = 0x7fffffff;
#endif
  if (geometry.blocks > most_blocks) throw std::length_error("x is too large for one launch");
  use_device(call);
  void* arguments[] = {&op};
  const auto function = reinterpret_cast<const void*>(kernel);
  const auto stream = reinterpret_cast<DSOPS_RUNTIME(Stream_t)>(call.stream);
  const size_t shared = geometry.shared_bytes;
#if !defined(__HIP__)
  if (shared > 48 * 1024) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               most_shared_bytes(call)));
  }
#endif
#if CUDART_VERSION >= 12030
  if (has_launch_attributes(kernel, call)) {
    cudaLaunchAttribute ways[2] = {{}, cluster_of(geometry.team)};
    ways[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    ways[0].val.programmaticStreamSerializationAllowed = 1;
    const unsigned count = geometry.team > 1 ? 2 : 1;
    const cudaLaunchConfig_t config{
        dim3(geometry.blocks), geometry.block, shared, stream, ways, count};
    return check(cudaLaunchKernelExC(&config, function, arguments));
  }
#endif
  check(DSOPS_RUNTIME(LaunchKernel)(function, dim3(geometry.blocks), geometry.block, arguments,
                                    shared, stream));
}

inline bool is_aligned(const void* p) { return u64(p) % 16 == 0; }
inline bool is_aligned(const Table& table) { return is_aligned(table.data); }

inline bool is_aligned(const Strides& strides) {
  i64 steps = strides.pitch;
  for (int k = 0; k < strides.jumps; ++k) steps |= strides.jump[k].elements;
  return steps % kChunk == 0;
}

inline bool is_aligned(const TableRows& rows) {
  return is_aligned(rows.table) && is_aligned(rows.strides);
}

template <class T>
bool is_aligned(const Rows<T>& rows) {
  return is_aligned(rows.data) && is_aligned(rows.strides);
}

// Whether rows of this width, in each of these arrays, consist of whole chunks.
template <class... Array>
bool whole_chunks(i64 width, const Array&... arrays) {
  return width % kChunk == 0 && (is_aligned(arrays) && ...);
}

// Whether a block can hold a row at this many chunks to a thread.
inline bool fits(i64 width, int held, int threads = kMaxThreads) {
  return width <= i64(held) * kChunk * threads;
}

// For a kernel that follows row.cuh. How a row is shared out does not depend on the number of
// rows, so neither does its result.
inline Geometry row_geometry(i64 rows, i64 width, int held, int least_lanes = 1, int block = 64) {
  const i64 wanted = lesser<i64>(ceil_div(width, held * kChunk), kMaxThreads);
  int lanes = least_lanes;
  while (lanes < wanted) lanes += lesser(lanes, vendor::kWarp);
  const int rows_per_block = lanes < block ? block / lanes : 1;
  return {ceil_div(rows, rows_per_block), dim3(lanes, rows_per_block)};
}

// The same for rows that each take a team of blocks.
inline Geometry team_geometry(i64 rows, i64 width, int held, int team) {
  return {rows * team, row_geometry(1, ceil_div(width, team), held).block, team};
}

// The size of team whose blocks put the most of a row in a multiprocessor's registers, or 0 if none
// can hold it. Of equals the largest is best, as its blocks there are more, each in another phase.
inline int best_team(i64 width, int held) {
  int best = 0;
  for (i64 team = 2, most = 0; team <= kMostInTeam; ++team) {
    if (!fits(width, held, team * kMaxThreads)) continue;
    const i64 blocks = kMaxThreads / team_geometry(1, width, held, team).block.x;
    if (blocks * width / team >= most) best = int(team), most = blocks * width / team;
  }
  return best;
}

// Launches the first of an op's kernels for WholeRow, LooseRow and WideRow that suits its rows.
template <class T, template <class> class Op>
void launch_rows(void (*whole)(Op<T>), void (*loose)(Op<T>), void (*wide)(Op<T>), bool aligned,
                 const Op<T>& op, const Call& call) {
  const Geometry rows = row_geometry(op.rows, op.width, kHeld<T>, aligned ? 1 : kLooseLanes);
  if (fits(op.width, kHeld<T>)) return launch(aligned ? whole : loose, rows, op, call);
  const int team = best_team(op.width, kHeld<T>);
  if (team && teams_at_once(loose, team, kMaxThreads, call)) {
    return launch(loose, team_geometry(op.rows, op.width, kHeld<T>, team), op, call);
  }
  launch(wide, rows, op, call);
}

}  // namespace dsops::gpu
