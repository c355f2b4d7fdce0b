// Answers a build's own program that asks for the GPU. Outside that build, the real calls are made.
#include <stdlib.h>
#include <string.h>

static inline int declared_gpu(void) {
  const char* arch = getenv("RECIPE_GEN_GPU");
  return arch ? atoi(arch) : 0;
}

// The runtime and the driver number their attributes alike: 75 is the major, 76 the minor.
static inline int declared_attribute(int which) {
  return which == 75 ? declared_gpu() / 10 : which == 76 ? declared_gpu() % 10 : 0;
}

#if __has_include(<cuda_runtime_api.h>)
#include <cuda_runtime_api.h>
static inline cudaError_t declared_properties(struct cudaDeviceProp* gpu, int index) {
  if (!declared_gpu()) return cudaGetDeviceProperties(gpu, index);
  memset(gpu, 0, sizeof *gpu);
  strcpy(gpu->name, "Declared target");
  gpu->major = declared_attribute(75), gpu->minor = declared_attribute(76), gpu->warpSize = 32;
  return cudaSuccess;
}
#undef cudaGetDeviceProperties
#define cudaGetDeviceProperties declared_properties

#define ANSWER(call, parameters, arguments, effect)                        \
  static inline cudaError_t declared_##call parameters {                   \
    return declared_gpu() ? ((void)(effect), cudaSuccess) : call arguments; \
  }
ANSWER(cudaGetDeviceCount, (int* to), (to), *to = 1)
ANSWER(cudaGetDevice, (int* to), (to), *to = 0)
ANSWER(cudaSetDevice, (int index), (index), 0)
ANSWER(cudaDriverGetVersion, (int* to), (to), *to = CUDART_VERSION)
ANSWER(cudaDeviceGetAttribute, (int* to, enum cudaDeviceAttr which, int index), (to, which, index),
       *to = declared_attribute(which))
#undef ANSWER
#define cudaGetDeviceCount declared_cudaGetDeviceCount
#define cudaGetDevice declared_cudaGetDevice
#define cudaSetDevice declared_cudaSetDevice
#define cudaDriverGetVersion declared_cudaDriverGetVersion
#define cudaDeviceGetAttribute declared_cudaDeviceGetAttribute
#endif

// The driver is opened only when it is needed, so that the program starts where there is none.
#ifdef DECLARED_DRIVER
#include <cuda.h>
#include <dlfcn.h>
#define ANSWER(call, parameters, arguments, effect)                           \
  static inline CUresult declared_##call parameters {                         \
    if (declared_gpu()) return (void)(effect), CUDA_SUCCESS;                  \
    void* driver = dlopen("libcuda.so.1", RTLD_NOW);                          \
    if (!driver) return CUDA_ERROR_NO_DEVICE;                                 \
    return ((CUresult(*) parameters)dlsym(driver, #call)) arguments;          \
  }
ANSWER(cuInit, (unsigned flags), (flags), 0)
ANSWER(cuDeviceGetCount, (int* to), (to), *to = 1)
ANSWER(cuDeviceGet, (CUdevice* to, int index), (to, index), *to = 0)
ANSWER(cuDeviceGetName, (char* to, int size, CUdevice gpu), (to, size, gpu), *to = 0)
ANSWER(cuDeviceGetAttribute, (int* to, CUdevice_attribute which, CUdevice gpu), (to, which, gpu),
       *to = declared_attribute(which))
ANSWER(cuDeviceComputeCapability, (int* major, int* minor, CUdevice gpu), (major, minor, gpu),
       (*major = declared_attribute(75), *minor = declared_attribute(76)))
#undef ANSWER
#define cuInit declared_cuInit
#define cuDeviceGetCount declared_cuDeviceGetCount
#define cuDeviceGet declared_cuDeviceGet
#define cuDeviceGetName declared_cuDeviceGetName
#define cuDeviceGetAttribute declared_cuDeviceGetAttribute
#define cuDeviceComputeCapability declared_cuDeviceComputeCapability
#endif
