/* libdsops: quantizer and transformer kernels, with no Python and no torch.
 *
 * Each backend is a library with one function, which runs an op on named arguments. Link with
 * -ldsops_cpu, -ldsops_cuda or -ldsops_rocm. docs/reference/libdsops.md lists the ops.
 */
#ifndef DSOPS_H
#define DSOPS_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  DSOPS_FP32,
  DSOPS_FP16,
  DSOPS_BF16,
  DSOPS_INT8,
  DSOPS_UINT8,
  DSOPS_BOOL,
  DSOPS_INT64
} dsops_dtype;

/* An array in the backend's memory. The last dimension is dense; in an output, all are. */
typedef struct {
  void* data;
  dsops_dtype dtype;
  int ndim;
  const int64_t* shape;
  const int64_t* strides; /* in elements, or NULL for a dense array */
} dsops_view;

/* An array or, if `view` is NULL, a number. Optional arguments are left out. */
typedef struct {
  const char* name;
  const dsops_view* view;
  double number;
} dsops_arg;

/* Where an op runs. All zeros is the first GPU's default stream, or one thread of the CPU. */
typedef struct {
  int device;
  void* handle; /* a cudaStream_t or a hipStream_t */
  int threads;
} dsops_stream;

typedef enum {
  DSOPS_OK,
  DSOPS_BAD_ARGUMENT, /* nothing was written, and the message starts with the argument's name */
  DSOPS_NO_MEMORY,
  DSOPS_DEVICE_ERROR /* the message starts with the runtime's name for the error */
} dsops_code;

typedef struct {
  dsops_code code;
  char message[252];
} dsops_status;

/* Any thread may call these. On a GPU they queue the op and return, and allocate nothing. */
dsops_status dsops_cpu_run(const char* op, const dsops_arg* args, int count, dsops_stream stream);
dsops_status dsops_cuda_run(const char* op, const dsops_arg* args, int count, dsops_stream stream);
dsops_status dsops_rocm_run(const char* op, const dsops_arg* args, int count, dsops_stream stream);

/* If the code is DSOPS_OK, the message is the instruction set in use: baseline, avx2 or avx512. */
dsops_status dsops_cpu_isa(void);

#ifdef __cplusplus
}
#endif

#endif
