// The dot products of some vectors that lie end to end, conjugated, with one more. They are summed
// in double precision, and in a fixed order. blockIdx.y is the vector. With Squares for
// P::Sum, it gives the norm of the other one.
#pragma once

#include "core/arrivals.cuh"
#include "core/epilogue.cuh"

namespace tenferro {

// A sum of squares in three ranges, so that none overflows or underflows (Blue, 1978).
struct Squares {
  double small, medium, large;

  TF_INLINE void add(double x) {
    const double size = ::fabs(x);
    if (size > 0x1p486) {
      large += (x * 0x1p-538) * (x * 0x1p-538);
    } else if (size < 0x1p-480) {
      small += (x * 0x1p600) * (x * 0x1p600);
    } else {
      medium += x * x;
    }
  }

  TF_INLINE double root() const {
    if (large > 0) return ::sqrt(large + medium * 0x1p-538 * 0x1p-538) * 0x1p538;
    if (medium == 0) return ::sqrt(small) * 0x1p-600;
    return ::sqrt(medium + small * 0x1p-600 * 0x1p-600);
  }
};

template <class Same, class T>
TF_INLINE void multiply_add(Squares& sum, Same, T x) {
  sum.add(convert<double>(x));
  if constexpr (kIsComplex<T>) sum.add(x.im);
}

TF_INLINE void accumulate(Squares& sum, Squares x) {
  sum = {sum.small + x.small, sum.medium + x.medium, sum.large + x.large};
}

// The whole block calls this. Thread 0 gets the sum.
template <u32 Threads, class T>
TF_INLINE T block_sum(T x) {
  T* const shared = reinterpret_cast<T*>(shared_memory());
  shared[threadIdx.x] = x;
  reduce_in_shared<Threads>(shared, Threads, 1);
  return shared[threadIdx.x];
}

// `arrivals` is zero before and after, so that one buffer serves launch after launch.
template <class P>
TF_INLINE void dots(const typename P::A* vectors, const typename P::B* other,
                    typename P::Sum* partials, u32* arrivals, typename P::Out* out, u64 size) {
  using Sum = typename P::Sum;
  vectors += blockIdx.y * size;
  Sum sum = {};
#pragma unroll 4
  for (u64 at = u64{blockIdx.x} * P::kThreads + threadIdx.x; at < size;
       at += u64{gridDim.x} * P::kThreads) {
    multiply_add(sum, conjugate_if<true>(with_precision<double>(vectors[at])),
                 with_precision<double>(other[at]));
  }
  sum = block_sum<P::kThreads>(sum);

  if (gridDim.x > 1) {
    partials += blockIdx.y * gridDim.x;
    if (threadIdx.x == 0) partials[blockIdx.x] = sum;
    __threadfence();
    if (!arrives_last(arrivals + blockIdx.y, gridDim.x)) return;
    sum = {};
    for (u32 i = threadIdx.x; i < gridDim.x; i += P::kThreads) accumulate(sum, partials[i]);
    sum = block_sum<P::kThreads>(sum);
  }
  if (threadIdx.x != 0) return;
  arrivals[blockIdx.y] = 0;
  if constexpr (kIsSame<Sum, Squares>) {
    out[blockIdx.y] = sum.root();
  } else {
    out[blockIdx.y] = convert<typename P::Out>(sum);
  }
}

}  // namespace tenferro
