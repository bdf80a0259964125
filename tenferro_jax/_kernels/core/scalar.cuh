// Element types and their arithmetic.
#pragma once

#include "core/hardware.cuh"

namespace tenferro {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;

template <class Real>
struct alignas(2 * sizeof(Real)) Complex {
  Real re, im;
};

template <class T>
constexpr bool kIsComplex = false;
template <class Real>
constexpr bool kIsComplex<Complex<Real>> = true;

template <class T, class Bits>
TF_INLINE T from_bits(Bits bits) {
  static_assert(sizeof(T) == sizeof(Bits));
  T value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

#ifndef TF_HAS_BFLOAT16
TF_INLINE u16 to_bfloat16(float x) {
  const u32 bits = from_bits<u32>(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
#endif

// The half types have no arithmetic of their own.
struct Float16 {
  u16 bits;
  static TF_INLINE Float16 nearest(float x) { return {to_float16(x)}; }
  TF_INLINE float value() const { return from_float16(bits); }
};

struct BFloat16 {
  u16 bits;
  static TF_INLINE BFloat16 nearest(float x) { return {to_bfloat16(x)}; }
  TF_INLINE float value() const { return from_bits<float>(u32{bits} << 16); }
};

template <class A, class B>
constexpr bool kIsSame = false;
template <class T>
constexpr bool kIsSame<T, T> = true;

template <class T, class... Options>
constexpr bool kIsOneOf = (kIsSame<T, Options> || ...);

template <class T>
constexpr bool kIsHalf = kIsOneOf<T, Float16, BFloat16>;

template <class T>
TF_INLINE auto wide_zero() {
  if constexpr (kIsHalf<T>) {
    return float{};
  } else if constexpr (kIsOneOf<T, i8, u8, i16, u16, u32>) {
    return i32{};
  } else if constexpr (kIsSame<T, u64>) {
    return i64{};
  } else {
    return T{};
  }
}

// The type in which a contraction computes with values of type T.
template <class T>
using Wide = decltype(wide_zero<T>());

// A cast. From complex to real it keeps the real part, as the gradient of a real operand needs.
template <class To, class From>
TF_INLINE To convert(From x) {
  if constexpr (kIsHalf<From> && !kIsSame<To, From>) {
    return convert<To>(x.value());
  } else if constexpr (kIsHalf<To> && !kIsSame<To, From>) {
    return To::nearest(convert<float>(x));
  } else if constexpr (kIsComplex<To>) {
    using Real = decltype(To::re);
    if constexpr (kIsComplex<From>) {
      return {static_cast<Real>(x.re), static_cast<Real>(x.im)};
    } else {
      return {static_cast<Real>(x), 0};
    }
  } else if constexpr (kIsComplex<From>) {
    return static_cast<To>(x.re);
  } else {
    return static_cast<To>(x);
  }
}

// Between a type and its Wide, and no copy where those are the same.
template <class To, class From>
TF_INLINE decltype(auto) as(const From& x) {
  if constexpr (kIsSame<To, From>) {
    return (x);
  } else {
    return convert<To>(x);
  }
}

// Changes the precision only: a real factor of a complex product stays real.
template <class Real, class T>
TF_INLINE auto with_precision(T x) {
  if constexpr (kIsComplex<T>) {
    return convert<Complex<Real>>(x);
  } else {
    return convert<Real>(x);
  }
}

template <bool Conjugate, class T>
TF_INLINE T conjugate_if(T x) {
  if constexpr (Conjugate && kIsComplex<T>) x.im = -x.im;
  return x;
}

// sum += a * b. Integers wrap round; booleans use `and` and `or`.
TF_INLINE void multiply_add(bool& sum, bool a, bool b) { sum |= a & b; }
TF_INLINE void multiply_add(i32& sum, i32 a, i32 b) { sum = u32(sum) + u32(a) * u32(b); }
TF_INLINE void multiply_add(i64& sum, i64 a, i64 b) { sum = u64(sum) + u64(a) * u64(b); }
TF_INLINE void multiply_add(float& sum, float a, float b) { sum += a * b; }
TF_INLINE void multiply_add(double& sum, double a, double b) { sum += a * b; }

template <class Real>
TF_INLINE void multiply_add(Complex<Real>& sum, Real a, Complex<Real> b) {
  multiply_add(sum.re, a, b.re);
  multiply_add(sum.im, a, b.im);
}

template <class Real>
TF_INLINE void multiply_add(Complex<Real>& sum, Complex<Real> a, Real b) {
  multiply_add(sum, b, a);
}

template <class Real>
TF_INLINE void multiply_add(Complex<Real>& sum, Complex<Real> a, Complex<Real> b) {
  multiply_add(sum, a.re, b);
  multiply_add(sum, a.im, Complex<Real>{-b.im, b.re});
}

template <class T>
TF_INLINE void accumulate(T& sum, T x) {
  if constexpr (kIsComplex<T>) {
    multiply_add(sum, x, decltype(T::re){1});
  } else {
    multiply_add(sum, x, T{1});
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

// The zero whose addition changes nothing, not even the sign of another zero.
template <class T>
TF_INLINE T negative_zero() {
  if constexpr (kIsComplex<T>) {
    return {-0.0, -0.0};
  } else {
    return static_cast<T>(-0.0);
  }
}

template <class T>
TF_INLINE bool is_zero(T x) {
  if constexpr (kIsComplex<T>) {
    return x.re == 0 && x.im == 0;
  } else {
    return x == T{};
  }
}

// sum += factor * x, where a factor with no imaginary part does not turn infinities into NaN.
template <class T>
TF_INLINE void scale_add(T& sum, T factor, T x) {
  if constexpr (kIsComplex<T>) {
    if (factor.im == 0) return multiply_add(sum, factor.re, x);
  }
  multiply_add(sum, factor, x);
}

}  // namespace tenferro
