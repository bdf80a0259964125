// Grids, blocks, and tiles of up to a warp.
#pragma once

namespace cooperative_groups {

struct thread_block {
  static void sync(int line = __builtin_LINE()) { __syncthreads(line); }
  static unsigned num_threads() { return blockDim.x * blockDim.y * blockDim.z; }
  static unsigned size() { return num_threads(); }
  static unsigned thread_rank() {
    return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
  }
  static dim3 group_index() { return blockIdx; }
  static dim3 thread_index() { return threadIdx; }
  static dim3 dim_threads() { return blockDim; }
  static dim3 group_dim() { return blockDim; }
};

struct grid_group {
  using Count = unsigned long long;

  static void sync(int line = __builtin_LINE()) { shim_grid_barrier(line); }
  static Count num_blocks() { return Count{gridDim.x} * gridDim.y * gridDim.z; }
  static Count num_threads() { return num_blocks() * thread_block::size(); }
  static Count size() { return num_threads(); }
  static Count block_rank() {
    return blockIdx.x + gridDim.x * (blockIdx.y + Count{gridDim.y} * blockIdx.z);
  }
  static Count thread_rank() {
    return block_rank() * thread_block::size() + thread_block::thread_rank();
  }
  static dim3 block_index() { return blockIdx; }
  static dim3 dim_blocks() { return gridDim; }
  static dim3 group_dim() { return gridDim; }
};

template <unsigned Size, class Parent = void>
class thread_block_tile {
  static_assert(Size <= 32 && (Size & (Size - 1)) == 0, "the interpreter's tiles fit in a warp");

 public:
  explicit thread_block_tile(unsigned parent_size) : parent_size_(parent_size) {}
  template <class Other>
  thread_block_tile(thread_block_tile<Size, Other> other) : parent_size_(other.parent_size_) {}

  static constexpr unsigned num_threads() { return Size; }
  static constexpr unsigned size() { return Size; }
  static unsigned thread_rank() { return shim_lane() % Size; }
  unsigned meta_group_size() const { return (parent_size_ + Size - 1) / Size; }
  unsigned meta_group_rank() const { return thread_block::thread_rank() % parent_size_ / Size; }

  static void sync(int = 0) { __syncwarp(mask()); }
  static int any(int vote) { return __any_sync(mask(), vote); }
  static int all(int vote) { return __all_sync(mask(), vote); }
  static unsigned ballot(int vote) { return __ballot_sync(mask(), vote) >> first(); }

  template <class T>
  static unsigned match_any(T value) {
    return __match_any_sync(mask(), value) >> first();
  }
  template <class T>
  static T shfl(T value, int source) {
    return __shfl_sync(mask(), value, source, Size);
  }
  template <class T>
  static T shfl_up(T value, unsigned delta) {
    return __shfl_up_sync(mask(), value, delta, Size);
  }
  template <class T>
  static T shfl_down(T value, unsigned delta) {
    return __shfl_down_sync(mask(), value, delta, Size);
  }
  template <class T>
  static T shfl_xor(T value, unsigned flipped) {
    return __shfl_xor_sync(mask(), value, flipped, Size);
  }

 private:
  template <unsigned, class>
  friend class thread_block_tile;

  static unsigned first() { return shim_lane() / Size * Size; }
  static unsigned mask() { return ~0u >> (32 - Size) << first(); }

  unsigned parent_size_;
};

inline thread_block this_thread_block() { return {}; }
inline grid_group this_grid() { return {}; }

template <unsigned Size, class Parent>
thread_block_tile<Size, Parent> tiled_partition(const Parent& parent) {
  return thread_block_tile<Size, Parent>(parent.size());
}

template <class Group>
void sync(const Group& group, int line = __builtin_LINE()) {
  group.sync(line);
}

}  // namespace cooperative_groups
