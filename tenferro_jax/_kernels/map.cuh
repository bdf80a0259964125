// A map: one scalar program at every point of a box. P is generated from the program:
//   read(buffers, point)            does all the loads, and returns them as P::Loaded
//   write(buffers, point, loaded)   does the arithmetic and the stores
// The two are apart so that a thread has many loads in flight before it needs the first.
#pragma once

#include "index_map.cuh"
#include "math.cuh"

namespace tenferro {

template <class P>
TF_INLINE void map(typename P::Buffers buffers, u64 size) {
  using Counter = typename P::Counter;
  const Counter first = Counter{blockIdx.x} * (P::kThreads * P::kUnroll) + threadIdx.x;
  const Counter last = size - 1;
  typename P::Point points[P::kUnroll];
  typename P::Loaded loaded[P::kUnroll];
#pragma unroll
  for (u32 i = 0; i < P::kUnroll; ++i) {
    // Past the end it reads the last point again, which keeps branches from between the loads.
    points[i] = {smaller<Counter>(first + i * P::kThreads, last)};
    loaded[i] = P::read(buffers, points[i]);
  }
#pragma unroll
  for (u32 i = 0; i < P::kUnroll; ++i) {
    if (first + i * P::kThreads <= last) P::write(buffers, points[i], loaded[i]);
  }
}

}  // namespace tenferro
