// The scalar arithmetic of the decompositions, on real and complex numbers alike.
#pragma once

#include "core/scalar.cuh"

namespace tenferro {

template <class T>
TF_INLINE auto real_part(T x) {
  if constexpr (kIsComplex<T>) {
    return x.re;
  } else {
    return x;
  }
}

template <class T>
using RealOf = decltype(real_part(T{}));

template <class T>
constexpr bool kIsSingle = kIsSame<RealOf<T>, float>;

TF_INLINE double not_a_number() { return from_bits<double>(~u64{0}); }

template <class T>
TF_INLINE T conjugate(T x) {
  return conjugate_if<true>(x);
}

template <class T>
TF_INLINE T negated(T x) {
  if constexpr (kIsComplex<T>) {
    return {-x.re, -x.im};
  } else {
    return -x;
  }
}

template <class Factor, class T>
TF_INLINE T times(Factor factor, T x) {
  T product{};
  multiply_add(product, with_precision<RealOf<T>>(factor), x);
  return product;
}

// The fma is explicit, so that two threads that rank one value get the same bits.
template <class T>
TF_INLINE RealOf<T> squared_magnitude(T x) {
  if constexpr (kIsComplex<T>) {
    return fma(x.re, x.re, x.im * x.im);
  } else {
    return x * x;
  }
}

template <class T>
TF_INLINE bool is_real(T x) {
  if constexpr (kIsComplex<T>) {
    return x.im == 0;
  } else {
    return true;
  }
}

// The real part must be at least as large as the imaginary one.
template <class T>
TF_INLINE T reciprocal(T x) {
  if constexpr (kIsComplex<T>) {
    const RealOf<T> ratio = x.im / x.re, re = 1 / fma(x.im, ratio, x.re);
    return {re, -ratio * re};
  } else {
    return 1 / x;
  }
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
    return {sqrt(square), copysign(T{1}, x)};
  }
}

template <class Real>
TF_INLINE Complex<Real> shuffle(Complex<Real> x, u32 lane) {
  return {shuffle(x.re, lane), shuffle(x.im, lane)};
}

// Over the lanes whose numbers differ in the bits from `First` to below `End`.
template <u32 First, u32 End, class T>
TF_INLINE T lanes_sum(T x) {
#pragma unroll
  for (u32 distance = First; distance < End; distance *= 2) {
    accumulate(x, shuffle(x, threadIdx.x % 32 ^ distance));
  }
  return x;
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

// Sums each of the values over the warp. Lane j gets the sum of value j % Count.
template <u32 Count, class T>
TF_INLINE T transposed_sum(T (&values)[Count]) {
  const u32 lane = threadIdx.x % 32;
#pragma unroll
  for (u32 half = Count / 2; half > 0; half /= 2) {
#pragma unroll
    for (u32 j = 0; j < Count / 2; ++j) {
      if (j >= half) continue;
      const T low = values[j], high = values[j + half];
      values[j] = lane & half ? high : low;
      accumulate(values[j], shuffle(lane & half ? low : high, lane ^ half));
    }
  }
  return lanes_sum<Count, 32>(values[0]);
}

// The value that lane `lane` of this half-warp has.
template <class T>
TF_INLINE T from_half_warp(T x, u32 lane) {
  return shuffle(x, (threadIdx.x & 16) + lane);
}

}  // namespace tenferro
