// The scalar arithmetic of the decompositions, on double and Complex<double> alike.
#pragma once

#include "core/scalar.cuh"

namespace tenferro {

TF_INLINE double not_a_number() { return from_bits<double>(~u64{0}); }

template <class T>
TF_INLINE T conjugate(T x) {
  return conjugate_if<true>(x);
}

TF_INLINE double negated(double x) { return -x; }
TF_INLINE Complex<double> negated(Complex<double> x) { return {-x.re, -x.im}; }

template <class Factor, class T>
TF_INLINE T times(Factor factor, T x) {
  T product{};
  multiply_add(product, factor, x);
  return product;
}

// The fma is explicit, so that two threads that rank one value get the same bits.
TF_INLINE double squared_magnitude(double x) { return x * x; }
TF_INLINE double squared_magnitude(Complex<double> x) { return fma(x.re, x.re, x.im * x.im); }

TF_INLINE bool is_real(double) { return true; }
TF_INLINE bool is_real(Complex<double> x) { return x.im == 0; }

// The real part must be at least as large as the imaginary one.
TF_INLINE double reciprocal(double x) { return 1 / x; }
TF_INLINE Complex<double> reciprocal(Complex<double> x) {
  const double ratio = x.im / x.re, re = 1 / fma(x.im, ratio, x.re);
  return {re, -ratio * re};
}

template <class T>
struct Polar {
  double magnitude;
  T phase;
};

// What is so small that its square has lost bits counts as zero, with the phase 1.
template <class T>
TF_INLINE Polar<T> polar(T x) {
  const double square = squared_magnitude(x);
  if (square < 1e-280) return {0, convert<T>(1.0)};
  if constexpr (kIsComplex<T>) {
    return {sqrt(square), times(rsqrt(square), x)};
  } else {
    return {sqrt(square), copysign(1.0, x)};
  }
}

TF_INLINE Complex<double> shuffle(Complex<double> x, u32 lane) {
  return {shuffle(x.re, lane), shuffle(x.im, lane)};
}

// Over the 16 lanes of a half-warp, each of which gets the result. The whole warp must call it.
template <class T, class Combine>
TF_INLINE T half_warp_reduce(T x, Combine combine) {
#pragma unroll
  for (u32 distance = 8; distance > 0; distance /= 2) {
    combine(x, shuffle(x, threadIdx.x % 32 ^ distance));
  }
  return x;
}

template <class T>
TF_INLINE T half_warp_sum(T x) {
  return half_warp_reduce(x, [](T& sum, T other) { accumulate(sum, other); });
}

TF_INLINE double half_warp_max(double x) {
  return half_warp_reduce(x, [](double& most, double other) { most = fmax(most, other); });
}

TF_INLINE double half_warp_min(double x) { return -half_warp_max(-x); }

// The value that lane `lane` of this half-warp has.
template <class T>
TF_INLINE T from_half_warp(T x, u32 lane) {
  return shuffle(x, (threadIdx.x & 16) + lane);
}

}  // namespace tenferro
