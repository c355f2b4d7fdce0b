__global__ void square_kernel(double* x) { *x *= *x; }

// Squares *x. Returns CUDA's error message, or nullptr if all went well.
const char* square_on_gpu(double* x) {
  double* shared = nullptr;
  cudaError_t status = cudaMallocManaged(&shared, sizeof(double));
  if (status != cudaSuccess) return cudaGetErrorString(status);

  *shared = *x;
  square_kernel<<<1, 1>>>(shared);
  status = cudaGetLastError();
  if (status == cudaSuccess) status = cudaDeviceSynchronize();
  if (status == cudaSuccess) *x = *shared;
  cudaFree(shared);
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}
