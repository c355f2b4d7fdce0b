#ifndef SMALL_ROWS
#define SMALL_ROWS 32
#endif
#ifndef LONG_ROWS
#define LONG_ROWS 16
#endif
#ifndef SMALL_BATCH
#define SMALL_BATCH 2
#endif
#ifndef FREE_ROWS
#define FREE_ROWS 32
#endif
#include <cuda.h>

#include <cstdlib>
#include <cstring>

#include "gpu/launch.cuh"
#include "linear/hopper/kernel.cuh"
#include "linear/hopper/launcher.h"

namespace dsops::hopper {
using gpu::check;

static int tuning(const char* name, int absent) {
  const char* text = std::getenv(name);
  return text && *text ? std::atoi(text) : absent;
}

static int attribute(cudaDeviceAttr which, const Call& call) {
  int value;
  check(cudaDeviceGetAttribute(&value, which, call.device));
  return value;
}

// The runtime hands out the driver's function, so the library need not link libcuda.
static auto* driver_encoder() {
  static const auto encode = [] {
    void* function = nullptr;
#if CUDART_VERSION >= 13000
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                           cudaEnableDefault));
#else
    check(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault));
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
  const CUresult error = driver_encoder()(
      reinterpret_cast<CUtensorMap*>(&map), type, 2, const_cast<Element*>(data), sizes, strides,
      box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
      CUtensorMapL2promotion(tuning("H_PROMO", 3)), CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (error) throw std::runtime_error("cuTensorMapEncodeTiled: error " + std::to_string(error));
  return map;
}

template <class T, class S>
static void launch_shape(const Linear<T>& op, int split, const Call& call) {
  const Layout& layout = op.layout;
  const i64 bytes = layout.bytes(layout.width);
  const int chunk_rows = op.experts.are_scattered(op.rows) ? 1 : S::kRows;
  const int chunks = int(ceil_div(op.rows, chunk_rows));
  const int feature_tiles = int(ceil_div(op.features, S::kFeatures));
  const int steps = int(ceil_div(layout.width, S::kColumns));
  const int at_once = tuning("H_ATONCE", S::kBlocksAtOnce);
  const int room = (gpu::most_shared_bytes(call) + 1024) / at_once - 1024;
  const int stages = lesser((room - 16 * kMostStages) / S::kStageBytes, kMostStages);
  split = lesser(split, steps);
  const i64 tiles = i64(chunks) * feature_tiles;
  const i64 resident = attribute(cudaDevAttrMultiProcessorCount, call) * at_once;
  const i64 blocks = split > 1 ? tiles * split : lesser(tiles, resident);
  const u32 to_group =
      layout.groups_per_row == 1 ? 0 : u32(ceil_div(1ll << 31, layout.group_size / kBlockColumns));
  const i64 pitch = op.rows > 1 ? op.x.strides.pitch : layout.width;
  gpu::use_device(call);
  const Product<T> product{
      tensor_map(op.x.data, op.rows, layout.width, pitch, S::kRows, kBoxColumns),
      tensor_map(op.data, layout.rows, bytes, bytes, S::kFeatures, S::kFeatureBytes),
      op.scale,
      op.offset,
      op.bias,
      op.y,
      op.experts,
      int(op.rows),
      int(op.features),
      int(layout.groups_per_row),
      to_group,
      chunk_rows,
      chunks,
      feature_tiles,
      steps,
      stages,
      tuning("H_KNOB", 9)};
  gpu::launch(hopper_linear_kernel<T, S>,
              {blocks, dim3(kThreads), split, stages * (S::kStageBytes + 16)}, product, call);
}

template <class T, Format Q>
static void launch_format(const Linear<T>& op, const Call& call) {
  const i64 per = op.experts.are_scattered(op.rows) ? 1 : ceil_div(op.rows, op.experts.count);
  int shape = 0;
  while (shape < 5 && per > 8 << shape) ++shape;
  shape = tuning("H_SHAPE", shape);
  const i64 chunks =
      op.experts.are_scattered(op.rows) ? op.rows : ceil_div(op.rows, 8 << lesser(shape, 4));
  const i64 tiles = chunks * ceil_div(op.features, shape == 5 ? 256 : 128);
  int split = 1;
  while (split < 8 && tiles * split * 2 <= 132) split *= 2;
  split = tuning("H_SPLIT", split);
  if (op.experts.of_row && !op.experts.are_scattered(op.rows)) split = 1;
  if (shape == 0) launch_shape<T, Shape<Q, 8, 1>>(op, split, call);
  if (shape == 1) launch_shape<T, Shape<Q, 16, 1>>(op, split, call);
  if (shape == 2) launch_shape<T, Shape<Q, 32, 1>>(op, split, call);
  if (shape == 3) launch_shape<T, Shape<Q, 64, 1>>(op, split, call);
  if (shape == 4) launch_shape<T, Shape<Q, 128, 1>>(op, split, call);
  if (shape == 5) launch_shape<T, Shape<Q, 128, 2>>(op, split, call);
  if (shape == 6) launch_shape<T, Shape<Q, 256, 1>>(op, split, call);
}

template <class T>
bool try_launch(const Linear<T>& op, const Call& call) {
  const Layout& layout = op.layout;
  const bool has_whole_blocks = (layout.width | layout.group_size) % kBlockColumns == 0;
  const bool fits_32_bits =
      (layout.rows | op.rows) >> 24 == 0 && layout.width >> 20 == 0 && layout.groups() >> 30 == 0;
  const bool has_plain_rows =
      !op.x.strides.jumps && (op.rows == 1 || op.x.strides.pitch >= layout.width);
  const bool can_store_pairs = op.features % 2 == 0 && u64(op.y) % 4 == 0;
  if (!has_whole_blocks || !fits_32_bits || !has_plain_rows || !can_store_pairs) return false;
  if (!gpu::whole_chunks(layout.width, op.x, op.data) || tuning("H_OFF", 0)) return false;
  if (attribute(cudaDevAttrComputeCapabilityMajor, call) != 9) return false;
#if defined(ONLY_INT4)
  if constexpr (std::is_same_v<T, bf16>) launch_format<T, kInt4>(op, call);
#else
  if (layout.floating) {
    launch_format<T, kFp8>(op, call);
  } else if (layout.bits == 8) {
    launch_format<T, kInt8>(op, call);
  } else {
    launch_format<T, kInt4>(op, call);
  }
#endif
  return true;
}

template bool try_launch(const Linear<fp16>&, const Call&);
template bool try_launch(const Linear<bf16>&, const Call&);

}  // namespace dsops::hopper
