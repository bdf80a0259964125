// Scales real numbers in place by a power of two.
#pragma once

#include "core/scalar.cuh"

namespace tenferro {

template <class P>
TF_INLINE void scale_in_place(const i32* exponent, typename P::Real* x, u64 size) {
  const i32 power = *exponent;
  if (power == 0) return;
  for (u64 i = blockIdx.x * P::kThreads + threadIdx.x; i < size; i += gridDim.x * P::kThreads) {
    x[i] = ldexp(x[i], power);
  }
}

}  // namespace tenferro
