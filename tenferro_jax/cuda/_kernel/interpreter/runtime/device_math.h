// CUDA's math functions, from the host's C library. Its <math.h> is slow to read, and declares
// names that a kernel may use, such as `select` and `div`.
#pragma once

namespace shim {

template <bool>
struct DoubleIf {};
template <>
struct DoubleIf<true> {
  using Type = double;
};

template <class T>
constexpr bool kIsClass = __is_class(T);

// Integers and mixed arguments are computed as doubles. Classes find overloads of their own.
template <class... T>
using Promoted = typename DoubleIf<(!kIsClass<T> && ...)>::Type;

constexpr double kPi = 3.14159265358979323846, kRootTwo = 1.41421356237309504880;

}  // namespace shim

#define SHIM_OVERLOADS(name)                        \
  inline float name(float x) { return name##f(x); } \
  template <class T>                                \
  shim::Promoted<T> name(T x) {                     \
    return name(double(x));                         \
  }

#define SHIM_UNARY(name)                    \
  extern "C" double name(double) noexcept;  \
  extern "C" float name##f(float) noexcept; \
  SHIM_OVERLOADS(name)

#define SHIM_BINARY(name)                                       \
  extern "C" double name(double, double) noexcept;              \
  extern "C" float name##f(float, float) noexcept;              \
  inline float name(float x, float y) { return name##f(x, y); } \
  template <class T, class U>                                   \
  shim::Promoted<T, U> name(T x, U y) {                         \
    return name(double(x), double(y));                          \
  }

// One that the C library lacks.
#define SHIM_DERIVED(name, value)                           \
  inline double name(double x) { return value; }            \
  inline float name##f(float x) { return name(double(x)); } \
  SHIM_OVERLOADS(name)

#define SHIM_TO_INTEGER(Integer, name)        \
  extern "C" Integer name(double) noexcept;   \
  extern "C" Integer name##f(float) noexcept; \
  inline Integer name(float x) { return name##f(x); }

#define SHIM_WITH(name, Other)                     \
  extern "C" double name(double, Other) noexcept;  \
  extern "C" float name##f(float, Other) noexcept; \
  inline float name(float x, Other other) { return name##f(x, other); }

// clang-format off
SHIM_UNARY(acos) SHIM_UNARY(acosh) SHIM_UNARY(asin) SHIM_UNARY(asinh) SHIM_UNARY(atan)
SHIM_UNARY(atanh) SHIM_UNARY(cbrt) SHIM_UNARY(ceil) SHIM_UNARY(cos) SHIM_UNARY(cosh)
SHIM_UNARY(erf) SHIM_UNARY(erfc) SHIM_UNARY(exp) SHIM_UNARY(exp10) SHIM_UNARY(exp2)
SHIM_UNARY(expm1) SHIM_UNARY(fabs) SHIM_UNARY(floor) SHIM_UNARY(j0) SHIM_UNARY(j1)
SHIM_UNARY(lgamma) SHIM_UNARY(log) SHIM_UNARY(log10) SHIM_UNARY(log1p) SHIM_UNARY(log2)
SHIM_UNARY(logb) SHIM_UNARY(nearbyint) SHIM_UNARY(rint) SHIM_UNARY(round) SHIM_UNARY(sin)
SHIM_UNARY(sinh) SHIM_UNARY(sqrt) SHIM_UNARY(tan) SHIM_UNARY(tanh) SHIM_UNARY(tgamma)
SHIM_UNARY(trunc) SHIM_UNARY(y0) SHIM_UNARY(y1)
SHIM_BINARY(atan2) SHIM_BINARY(copysign) SHIM_BINARY(fdim) SHIM_BINARY(fmax) SHIM_BINARY(fmin)
SHIM_BINARY(fmod) SHIM_BINARY(hypot) SHIM_BINARY(nextafter) SHIM_BINARY(pow) SHIM_BINARY(remainder)
SHIM_TO_INTEGER(int, ilogb) SHIM_TO_INTEGER(long, lrint) SHIM_TO_INTEGER(long, lround)
SHIM_TO_INTEGER(long long, llrint) SHIM_TO_INTEGER(long long, llround)
SHIM_WITH(ldexp, int) SHIM_WITH(scalbn, int) SHIM_WITH(frexp, int*)

extern "C" {
double fma(double, double, double) noexcept;
float fmaf(float, float, float) noexcept;
double nan(const char*) noexcept;
float nanf(const char*) noexcept;
}
// clang-format on

inline float fma(float x, float y, float z) { return fmaf(x, y, z); }
inline float pow(float x, int n) { return powf(x, n); }

namespace shim {

// The argument is reduced first, so that whole and half turns are exact.
inline double sin_of_turns(double x, int quarters) {
  const double turn = remainder(x, 2.0), nearest = rint(2 * turn),
               rest = kPi * (turn - nearest / 2);
  if (turn != turn) return turn;
  const int quadrant = (int(nearest) + quarters) & 3;
  const double size = quadrant % 2 ? cos(rest) : sin(rest);
  return quadrant < 2 ? size : 0 - size;
}

// Newton's method on log(erfc), which is concave, from above the root.
inline double inverse_erfc(double y) {
  if (y > 1) return -inverse_erfc(2 - y);
  double x = sqrt(0 - log(y));
  for (int step = 0; step < 12 && y > 0; ++step) {
    x += log(erfc(x) / y) * erfc(x) * exp(x * x / 2) * exp(x * x / 2) * sqrt(kPi) / 2;
  }
  return x;
}

inline double inverse_erf(double y) {
  if (!(fabs(y) < 0.5)) return copysign(inverse_erfc(1 - fabs(y)), y);
  double x = y;
  for (int step = 0; step < 6; ++step) x -= (erf(x) - y) * exp(x * x) * sqrt(kPi) / 2;
  return x;
}

// CUDA's conversions saturate, and take NaN to zero.
template <class Integer>
Integer saturated(double x) {
  constexpr bool kIsSigned = Integer(-1) < 0;
  constexpr Integer kMost = ~0ull >> (64 - 8 * sizeof(Integer) + kIsSigned), kLeast = ~kMost;
  return x != x ? 0 : x >= double(kMost) ? kMost : x <= double(kLeast) ? kLeast : Integer(x);
}

}  // namespace shim

SHIM_DERIVED(rsqrt, 1 / sqrt(x))
SHIM_DERIVED(rcbrt, 1 / cbrt(x))
SHIM_DERIVED(sinpi, shim::sin_of_turns(x, 0))
SHIM_DERIVED(cospi, shim::sin_of_turns(x, 1))
SHIM_DERIVED(erfinv, shim::inverse_erf(x))
SHIM_DERIVED(erfcinv, shim::inverse_erfc(x))
SHIM_DERIVED(normcdf, erfc(-x / shim::kRootTwo) / 2)
SHIM_DERIVED(normcdfinv, -shim::kRootTwo* shim::inverse_erfc(2 * x))

#define SHIM_FOR_FLOAT(T, f)                                                                 \
  inline void sincos##f(T x, T* sine, T* cosine) { *sine = sin(x), *cosine = cos(x); }       \
  inline void sincospi##f(T x, T* sine, T* cosine) { *sine = sinpi(x), *cosine = cospi(x); } \
  inline T modf##f(T x, T* whole) {                                                          \
    return *whole = trunc(x), copysign(x == *whole ? 0 : x - *whole, x);                     \
  }                                                                                          \
  inline T rhypot##f(T x, T y) { return 1 / hypot(x, y); }                                   \
  inline T norm3d##f(T x, T y, T z) { return hypot(hypot(x, y), z); }                        \
  inline T rnorm3d##f(T x, T y, T z) { return 1 / hypot(hypot(x, y), z); }
SHIM_FOR_FLOAT(double, )
SHIM_FOR_FLOAT(float, )
SHIM_FOR_FLOAT(float, f)

#define SHIM_FLOAT(T, letter)                                 \
  inline bool isnan(T x) { return __builtin_isnan(x); }       \
  inline bool isinf(T x) { return __builtin_isinf(x); }       \
  inline bool isfinite(T x) { return __builtin_isfinite(x); } \
  inline bool signbit(T x) { return __builtin_signbit(x); }   \
  inline T abs(T x) { return fabs(x); }                       \
  inline T __##letter##add_rn(T x, T y) { return x + y; }     \
  inline T __##letter##sub_rn(T x, T y) { return x - y; }     \
  inline T __##letter##mul_rn(T x, T y) { return x * y; }     \
  inline T __##letter##div_rn(T x, T y) { return x / y; }     \
  inline T __##letter##rcp_rn(T x) { return 1 / x; }          \
  inline T __##letter##sqrt_rn(T x) { return sqrt(x); }
SHIM_FLOAT(float, f)
SHIM_FLOAT(double, d)

inline float __fmaf_rn(float x, float y, float z) { return fmaf(x, y, z); }
inline double __fma_rn(double x, double y, double z) { return fma(x, y, z); }
inline float __frsqrt_rn(float x) { return rsqrtf(x); }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }

// The fast approximations are accurate here.
#define SHIM_FAST(name) \
  inline float __##name(float x) { return name(x); }
SHIM_FAST(expf)
SHIM_FAST(exp10f)
SHIM_FAST(logf)
SHIM_FAST(log2f)
SHIM_FAST(log10f)
SHIM_FAST(sinf)
SHIM_FAST(cosf)
SHIM_FAST(tanf)
SHIM_FAST(tanhf)
inline float __powf(float x, float y) { return powf(x, y); }
inline float fdividef(float x, float y) { return x / y; }
inline float __fdividef(float x, float y) { return x / y; }
inline void __sincosf(float x, float* sine, float* cosine) { sincosf(x, sine, cosine); }

#define SHIM_CONVERSIONS(T, name, Integer)                                               \
  inline Integer __##T##2##name##_rn(T x) { return shim::saturated<Integer>(rint(x)); }  \
  inline Integer __##T##2##name##_rz(T x) { return shim::saturated<Integer>(trunc(x)); } \
  inline Integer __##T##2##name##_ru(T x) { return shim::saturated<Integer>(ceil(x)); }  \
  inline Integer __##T##2##name##_rd(T x) { return shim::saturated<Integer>(floor(x)); } \
  inline T __##name##2##T##_rn(Integer x) { return x; }
SHIM_CONVERSIONS(float, int, int)
SHIM_CONVERSIONS(float, uint, unsigned)
SHIM_CONVERSIONS(float, ll, long long)
SHIM_CONVERSIONS(float, ull, unsigned long long)
SHIM_CONVERSIONS(double, int, int)
SHIM_CONVERSIONS(double, uint, unsigned)
SHIM_CONVERSIONS(double, ll, long long)
SHIM_CONVERSIONS(double, ull, unsigned long long)
inline float __double2float_rn(double x) { return x; }

#define SHIM_ORDER(Result, T, U)                        \
  inline Result min(T a, U b) { return a < b ? a : b; } \
  inline Result max(T a, U b) { return a < b ? b : a; }
#define SHIM_INTEGER(T)                          \
  SHIM_ORDER(T, T, T)                            \
  SHIM_ORDER(unsigned T, unsigned T, unsigned T) \
  SHIM_ORDER(unsigned T, T, unsigned T)          \
  SHIM_ORDER(unsigned T, unsigned T, T)          \
  inline T abs(T x) { return x < 0 ? -x : x; }
SHIM_INTEGER(int)
SHIM_INTEGER(long)
SHIM_INTEGER(long long)
inline long labs(long x) { return abs(x); }
inline long long llabs(long long x) { return abs(x); }
inline unsigned umin(unsigned a, unsigned b) { return min(a, b); }
inline unsigned umax(unsigned a, unsigned b) { return max(a, b); }

#define SHIM_FLOAT_ORDER(T, U)                     \
  inline auto min(T a, U b) { return fmin(a, b); } \
  inline auto max(T a, U b) { return fmax(a, b); }
SHIM_FLOAT_ORDER(float, float)
SHIM_FLOAT_ORDER(double, double)
SHIM_FLOAT_ORDER(float, double)
SHIM_FLOAT_ORDER(double, float)
