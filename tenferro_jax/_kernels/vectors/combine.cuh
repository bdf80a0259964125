// Linear combinations of some vectors that lie end to end. blockIdx.y is the combination.
#pragma once

#include "core/scalar.cuh"

namespace tenferro {

struct CombineArguments {
  u64 size;
  u64 count;  // Of the vectors, and of a combination's weights.
};

// The norm of what is left of the minuend, whose own squared norm follows its overlaps.
template <class Sum>
TF_INLINE double norm_of_rest(const Sum* overlaps, u32 count) {
  Sum removed = {};
  for (u32 j = 0; j < count; ++j) {
    multiply_add(removed, conjugate_if<true>(overlaps[j]), overlaps[j]);
  }
  const double square = convert<double>(overlaps[count]) - convert<double>(removed);
  return square > 0 ? ::sqrt(square) : 0;
}

// With a minuend, which may be `out`, the weights are overlaps with it, and the combination is
// subtracted from it. The rest is divided by `unit`, or without one by its own norm.
template <class P>
TF_INLINE void combine(const typename P::Element* vectors, const typename P::Sum* weights,
                       const typename P::Element* minuend, const double* unit,
                       typename P::Element* out, CombineArguments arguments) {
  using T = typename P::Element;
  using Real = typename P::Real;
  const auto [size, count] = arguments;
  const u64 first = u64{blockIdx.x} * P::kThreads * P::kUnroll + threadIdx.x;
  weights += blockIdx.y * count;
  out += blockIdx.y * size;

  T sums[P::kUnroll] = {};
#pragma unroll 2
  for (u32 j = 0; j < count; ++j) {
    const T weight = convert<T>(weights[j]);
#pragma unroll
    for (u32 i = 0; i < P::kUnroll; ++i) {
      const u64 at = first + i * P::kThreads;
      if (at < size) multiply_add(sums[i], weight, vectors[j * size + at]);
    }
  }
  const double divisor = !minuend ? 1 : unit ? *unit : norm_of_rest(weights, count);
  const Real scale = divisor > 0 ? 1 / divisor : 0;
#pragma unroll
  for (u32 i = 0; i < P::kUnroll; ++i) {
    const u64 at = first + i * P::kThreads;
    if (at >= size) return;
    T result = sums[i];
    if (minuend) {
      T rest = minuend[at];
      multiply_add(rest, Real{-1}, sums[i]);
      result = {};
      multiply_add(result, scale, rest);
    }
    out[at] = result;
  }
}

}  // namespace tenferro
