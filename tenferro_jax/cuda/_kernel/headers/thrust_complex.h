// Thrust's own <thrust/complex.h> needs the host's standard library, which NVRTC lacks. This gives
// its names to libcu++'s class, which has the same layout.
#pragma once

#include <cuda/std/complex>
#include <cuda/std/type_traits>

namespace thrust {
using ::cuda::std::abs, ::cuda::std::arg, ::cuda::std::conj, ::cuda::std::norm;
using ::cuda::std::acos, ::cuda::std::asin, ::cuda::std::atan;
using ::cuda::std::acosh, ::cuda::std::asinh, ::cuda::std::atanh;
using ::cuda::std::complex, ::cuda::std::polar, ::cuda::std::proj;
using ::cuda::std::cos, ::cuda::std::sin, ::cuda::std::tan;
using ::cuda::std::cosh, ::cuda::std::sinh, ::cuda::std::tanh;
using ::cuda::std::exp, ::cuda::std::log, ::cuda::std::log10, ::cuda::std::pow, ::cuda::std::sqrt;

// For two different types of number.
template <class T, class U>
using tenferro_mixed =
    ::cuda::std::enable_if_t<::cuda::std::is_arithmetic_v<U> && !::cuda::std::is_same_v<T, U>,
                             complex<::cuda::std::common_type_t<T, U>>>;
}  // namespace thrust

// Thrust's operators promote, as in `2.0 * z` with a complex<float>.
#define TENFERRO_MIXED(op)                                                             \
  template <class T, class U, class Z = thrust::tenferro_mixed<T, U>>                  \
  __device__ Z operator op(const thrust::complex<T>& a, const thrust::complex<U>& b) { \
    return Z(a) op Z(b);                                                               \
  }                                                                                    \
  template <class T, class U, class Z = thrust::tenferro_mixed<T, U>>                  \
  __device__ Z operator op(const thrust::complex<T>& a, U b) {                         \
    return Z(a) op typename Z::value_type(b);                                          \
  }                                                                                    \
  template <class T, class U, class Z = thrust::tenferro_mixed<T, U>>                  \
  __device__ Z operator op(U a, const thrust::complex<T>& b) {                         \
    return typename Z::value_type(a) op Z(b);                                          \
  }
TENFERRO_MIXED(+)
TENFERRO_MIXED(-)
TENFERRO_MIXED(*)
TENFERRO_MIXED(/)
#undef TENFERRO_MIXED
