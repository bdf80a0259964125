// A block takes one row. Its size is a multiple of the warp's.

__device__ float block_sum(float value) {
  __shared__ float warps[32];
  for (int step = 16; step; step /= 2) value += __shfl_xor_sync(~0u, value, step);
  __syncthreads();  // An earlier call may still be reading.
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
  __syncthreads();
  float sum = 0;
  for (int warp = 0; warp < blockDim.x / 32; ++warp) sum += warps[warp];
  return sum;
}

__device__ float mean_product(const float* a, const float* b, int n) {
  float sum = 0;
  for (int i = threadIdx.x; i < n; i += blockDim.x) sum += a[i] * b[i];
  return block_sum(sum) / n;
}

__global__ void forward(const float* x, float* y, int n, float epsilon) {
  const size_t row = size_t{blockIdx.x} * n;
  const float scale = rsqrtf(mean_product(x + row, x + row, n) + epsilon);
  for (int i = threadIdx.x; i < n; i += blockDim.x) y[row + i] = scale * x[row + i];
}

__global__ void backward(const float* x, const float* dy, float* dx, int n, float epsilon) {
  const size_t row = size_t{blockIdx.x} * n;
  const float scale = rsqrtf(mean_product(x + row, x + row, n) + epsilon);
  const float along_x = scale * scale * mean_product(x + row, dy + row, n);
  for (int i = threadIdx.x; i < n; i += blockDim.x) {
    dx[row + i] = scale * (dy[row + i] - along_x * x[row + i]);
  }
}
