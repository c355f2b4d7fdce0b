#include <cuda.h>

#include <cstdlib>
#include <cstring>
#include <iterator>

#include "gpu/launch.cuh"
#include "linear/hopper/kernel.cuh"
#include "linear/hopper/launcher.h"
#include "linear/hopper/tiling.h"

namespace dsops::hopper {
using gpu::check;

static int attribute(cudaDeviceAttr which, const Call& call) {
  int value;
  check(cudaDeviceGetAttribute(&value, which, call.device));
  return value;
}

static bool is_wanted_on(const Call& call) {
  static const bool only_portable = [] {
    const char* value = std::getenv("DSOPS_PORTABLE_KERNELS");
    return value && std::strcmp(value, "1") == 0;
  }();
  return !only_portable && attribute(cudaDevAttrComputeCapabilityMajor, call) == 9;
}

// The runtime hands out the driver's function, so the library need not link libcuda.
static auto* driver_encoder() {
  static const auto encode = [] {
    const char* const name = "cuTensorMapEncodeTiled";
    void* function = nullptr;
#if CUDART_VERSION >= 13000
    check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault));
#else
    check(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault));
#endif
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  return encode;
}

// For boxes whose rows of 32, 64 or 128 bytes are swizzled.
template <class Element>
static TensorMap tensor_map(const Element* data, i64 rows, i64 columns, i64 pitch, int box_rows,
                            int box_columns) {
  const cuuint64_t sizes[] = {u64(columns), u64(rows)}, strides[] = {pitch * sizeof(Element)};
  const cuuint32_t box[] = {u32(box_columns), u32(box_rows)}, steps[] = {1, 1};
  const int box_bytes = box_columns * sizeof(Element);
  const auto swizzle = box_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                       : box_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                         : CU_TENSOR_MAP_SWIZZLE_32B;
  const auto type =
      sizeof(Element) == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  TensorMap map;
  const CUresult error =
      driver_encoder()(reinterpret_cast<CUtensorMap*>(&map), type, 2, const_cast<Element*>(data),
                       sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                       CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (error) throw std::runtime_error("cuTensorMapEncodeTiled: error " + std::to_string(error));
  return map;
}

template <class T, class S>
static void launch_shape(const Linear<T>& op, const Problem& problem, const Tiling& tiling,
                         const Call& call) {
  const Layout& layout = op.layout;
  const i64 bytes = layout.bytes(layout.width);
  const i64 x_pitch = op.rows > 1 ? op.x.strides.pitch : layout.width;
  // The driver needs a context on this thread, which autograd's threads may not have yet.
  check(cudaSetDevice(call.device));
  Product<T> product{};
  product.chunk_rows = int(chunk_rows(problem, S::kRows));
  product.copy_rows = product.chunk_rows;
  // A second copy has to start where the swizzling does, which repeats every eight rows.
  if (S::kCopiesInBox == 2) product.copy_rows = 8 * int(ceil_div(product.chunk_rows, 16));
  product.x = tensor_map(op.x.data, op.rows, layout.width, x_pitch, product.copy_rows, kBoxColumns);
  for (int half = 0; half < 2; ++half) {
    const Weight weight = op.weight(half == 1 && op.is_gated());
    product.codes[half] =
        tensor_map(weight.data, layout.rows, bytes, bytes, kHalfFeatures, S::kFeatureBytes);
    product.scale[half] = weight.scale;
    product.offset[half] = weight.offset;
  }
  product.bias = op.bias;
  product.y = op.y;
  product.experts = op.experts;
  product.activation = op.activation;
  product.rows = int(op.rows);
  product.features = int(op.features);
  product.groups = int(layout.groups_per_row);
  product.to_group = u32(ceil_div(1ll << 31, layout.group_size / kBlockColumns));
  product.chunks = int(ceil_div(op.rows, product.chunk_rows));
  product.feature_tiles = int(feature_tiles(problem, tiling));
  product.steps = int(steps(problem, tiling));
  product.second_half = tiling.second_half;

  const i64 count = tiles(problem, tiling);
  const i64 multiprocessors = attribute(cudaDevAttrMultiProcessorCount, call);
  const i64 blocks =
      tiling.parts() > 1 ? count * tiling.cluster_size : lesser(count, multiprocessors);
  if (tiling.hands_over) {
    float* const flags = op.scratch + HandOver::sum_count(blocks, S::kRows);
    product.hand_over = {int(blocks + count % blocks), op.scratch, reinterpret_cast<u32*>(flags)};
    gpu::launch(lower_flags_kernel, {1, dim3(blocks)}, product.hand_over, call);
  }
  gpu::launch(hopper_linear_kernel<T, S>,
              {blocks, dim3(kThreads), tiling.cluster_size, S::kStages * S::kAllOfStage}, product,
              call);
}

template <class T, Format Q, int Index = 0>
static void launch_tiling(const Linear<T>& op, const Problem& problem, const Tiling& tiling,
                          const Call& call) {
  constexpr int kRows = kTileRows[Index];
  if constexpr (has_tile(Q, kRows)) {
    if (tiling.tile_rows == kRows) launch_shape<T, Shape<Q, kRows>>(op, problem, tiling, call);
  }
  if constexpr (Index + 1 < std::size(kTileRows)) {
    launch_tiling<T, Q, Index + 1>(op, problem, tiling, call);
  }
}

template <class T>
static bool suits(const Linear<T>& op) {
  const Layout& layout = op.layout;
  const bool has_whole_blocks = (layout.width | layout.group_size) % kBlockColumns == 0;
  const bool fits_32_bits = (layout.rows | op.rows) >> 24 == 0 && layout.width >> 20 == 0 &&
                            layout.groups() >> 30 == 0 && op.rows * op.features >> 37 == 0;
  const bool has_plain_rows =
      !op.x.strides.jumps && (op.rows == 1 || op.x.strides.pitch >= layout.width);
  const bool can_store_pairs = op.features % 2 == 0 && u64(op.y) % 4 == 0;
  return has_whole_blocks && fits_32_bits && has_plain_rows && can_store_pairs &&
         gpu::whole_chunks(layout.width, op.x, op.data, op.up.data, op.scratch);
}

template <class T>
bool try_launch(const Linear<T>& op, const Call& call) {
  if (!suits(op) || !is_wanted_on(call)) return false;
  const Format format = op.layout.floating ? kFp8 : op.layout.bits == 8 ? kInt8 : kInt4;
  const bool has_long_groups = op.layout.group_size % 128 == 0 && !op.offset;
  const Problem problem{format,     op.rows,       op.features,     op.layout.width,
                        op.experts, op.is_gated(), op.scratch_size, has_long_groups};
  if (is_portable_kernel_faster(problem)) return false;
  const Tiling tiling = best_tiling(problem, [&](int cluster_size) {
    if (cluster_size == 1) return attribute(cudaDevAttrMultiProcessorCount, call);
    // Like every shape, this one has a multiprocessor to itself, but by its registers alone.
    return gpu::teams_at_once(hopper_linear_kernel<T, Shape<kInt4, 256>>, cluster_size, kThreads,
                              call);
  });
  if (format == kInt4) launch_tiling<T, kInt4>(op, problem, tiling, call);
  if (format == kInt8) launch_tiling<T, kInt8>(op, problem, tiling, call);
  if (format == kFp8) launch_tiling<T, kFp8>(op, problem, tiling, call);
  return true;
}

template bool try_launch(const Linear<fp16>&, const Call&);
template bool try_launch(const Linear<bf16>&, const Call&);

}  // namespace dsops::hopper
