// An elementwise function of a flat vector and of another, or of a scalar. The size is an argument.
#pragma once

#include "elementwise/math.cuh"

namespace tenferro {

struct MapArguments {
  u64 size;
  u64 stride;  // Of the other operand: 0 for a scalar.
};

// Each takes `a` in the type of the computation, and `b` in that precision. Some ignore `b`.
namespace functions {

template <class T, class Function>
TF_INLINE T by_parts(T a, Function function) {
  if constexpr (kIsComplex<T>) {
    return {function(a.re), function(a.im)};
  } else {
    return function(a);
  }
}

template <class T, class U>
TF_INLINE T add(T a, U b) {
  return plus(a, convert<T>(b));
}

template <class T, class U>
TF_INLINE T subtract(T a, U b) {
  return minus(a, convert<T>(b));
}

template <class T, class U>
TF_INLINE T multiply(T a, U b) {
  if constexpr (kIsComplex<U>) {
    return times(a, b);
  } else {
    return by_parts(a, [&](U x) { return x * b; });
  }
}

template <class T, class U>
TF_INLINE T divide(T a, U b) {
  if constexpr (kIsComplex<U>) {
    return tenferro::divide(a, b);
  } else {
    return by_parts(a, [&](U x) { return x / b; });
  }
}

// It leaves `a` alone if its norm is zero.
template <class T, class U>
TF_INLINE T normalize(T a, U norm) {
  return is_zero(norm) ? a : functions::divide(a, norm);
}

// Zero stays zero under a negative power.
template <class T, class U>
TF_INLINE T power(T a, U b) {
  if (is_zero(a)) return convert<T>(is_zero(b) ? 1 : 0);
  if constexpr (kIsComplex<T>) {
    return tenferro::pow(a, convert<T>(b));
  } else {
    return ::pow(a, b);
  }
}

template <class T, class U>
TF_INLINE T negative(T a, U) {
  return negate(a);
}

template <class T, class U>
TF_INLINE T conjugate(T a, U) {
  return conjugate_if<true>(a);
}

// Storing a complex number as a real one keeps its real part.
template <class T, class U>
TF_INLINE T cast(T a, U) {
  return a;
}

template <class T, class U>
TF_INLINE T imag(T a, U) {
  if constexpr (kIsComplex<T>) {
    return {a.im, 0};
  } else {
    return 0;
  }
}

}  // namespace functions

template <class P>
TF_INLINE void map_vector(const typename P::A* a, const typename P::B* b, typename P::Out* out,
                          MapArguments arguments) {
  using Value = typename P::Value;
  const u64 first = u64{blockIdx.x} * P::kThreads * P::kUnroll + threadIdx.x;
  typename P::A own[P::kUnroll];
  typename P::B other[P::kUnroll];
#pragma unroll
  for (u32 i = 0; i < P::kUnroll; ++i) {
    const u64 at = first + i * P::kThreads;
    if (at < arguments.size) own[i] = a[at], other[i] = b[at * arguments.stride];
  }
#pragma unroll
  for (u32 i = 0; i < P::kUnroll; ++i) {
    const u64 at = first + i * P::kThreads;
    if (at >= arguments.size) return;
    out[at] = convert<typename P::Out>(
        P::apply(convert<Value>(own[i]), with_precision<typename P::Real>(other[i])));
  }
}

}  // namespace tenferro
