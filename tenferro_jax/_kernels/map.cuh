// A map: one scalar program at every point of a box. P is generated from the program:
//   read(buffers, point)            does all the loads, and returns them as P::Loaded
//   write(buffers, point, loaded)   does the arithmetic and the stores
// The two are apart so that a thread has many loads in flight before it needs the first.
#pragma once

#include "index_map.cuh"
#include "math.cuh"

namespace tenferro {

// A thread's points, `Stride` apart. Past the end it reads the last point again, which keeps
// branches from between the loads; well inside, plain offsets are cheaper still.
template <class P, u32 Stride, bool NearEnd, class Counter>
TF_INLINE void map_points(typename P::Buffers buffers, Counter first, Counter last) {
  typename P::Point points[P::kUnroll];
  typename P::Loaded loaded[P::kUnroll];
#pragma unroll
  for (u32 i = 0; i < P::kUnroll; ++i) {
    const Counter index = first + i * Stride;
    points[i] = {NearEnd ? smaller(index, last) : index};
    loaded[i] = P::read(buffers, points[i]);
  }
#pragma unroll
  for (u32 i = 0; i < P::kUnroll; ++i) {
    if (!NearEnd || first + i * Stride <= last) P::write(buffers, points[i], loaded[i]);
  }
}

template <class... T>
TF_INLINE bool all_aligned(T*... pointers) {
  return (reinterpret_cast<u64>(pointers) | ...) % 16 == 0;
}

template <class T>
TF_INLINE T* assume_aligned(T* pointer) {
  return static_cast<T*>(__builtin_assume_aligned(pointer, 16));
}

template <class P>
TF_INLINE void map(typename P::Buffers buffers, u64 size) {
  using Counter = typename P::Counter;
  const Counter start = Counter{blockIdx.x} * (P::kThreads * P::kUnroll), last = size - 1;
  if (blockIdx.x + 1 == gridDim.x) {
    return map_points<P, P::kThreads, true>(buffers, start + threadIdx.x, last);
  }
  // Accesses of single bytes cannot keep memory busy. Given adjacent points and aligned pointers,
  // the compiler joins them into 16-byte ones.
  if constexpr (P::kPacks) {
    if (P::are_aligned(buffers)) {
      return map_points<P, 1, false>(P::as_aligned(buffers), start + threadIdx.x * P::kUnroll,
                                     last);
    }
  }
  map_points<P, P::kThreads, false>(buffers, start + threadIdx.x, last);
}

}  // namespace tenferro
