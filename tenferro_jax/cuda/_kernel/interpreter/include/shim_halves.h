// The two 16-bit floats and their pairs. Each operation is done on doubles, and rounded once.
#pragma once

#define SHIM_HALF_OPERATOR(H, H2, name, op)                               \
  inline H operator op(H a, H b) { return double(float(a)) op float(b); } \
  inline H2 operator op(H2 a, H2 b) { return {a.x op b.x, a.y op b.y}; }  \
  inline H& operator op## = (H & a, H b) { return a = a op b; }           \
  inline H2& operator op## = (H2 & a, H2 b) { return a = a op b; }        \
  inline H __h##name(H a, H b) { return a op b; }                         \
  inline H __h##name##_rn(H a, H b) { return a op b; }                    \
  inline H2 __h##name##2(H2 a, H2 b) { return a op b; }

#define SHIM_HALF_COMPARISON(H, name, op)                            \
  inline bool operator op(H a, H b) { return float(a) op float(b); } \
  inline bool __h##name(H a, H b) { return a op b; }

#define SHIM_HALF_FUNCTION(H, H2, name)                    \
  inline H h##name(H x) { return name(double(float(x))); } \
  inline H2 h2##name(H2 v) { return {h##name(v.x), h##name(v.y)}; }

// `name` is the type as it is spelled within the names of CUDA's functions.
#define SHIM_HALF(H, H2, name, fraction_bits)                                                    \
  struct H {                                                                                     \
    unsigned short __x;                                                                          \
    H() = default;                                                                               \
    template <class T, class = shim::Promoted<T>>                                                \
    H(T x) : __x(shim_narrow(x, fraction_bits)) {}                                               \
    operator float() const { return shim_widen(__x, fraction_bits); }                            \
  };                                                                                             \
  struct alignas(4) H2 {                                                                         \
    H x, y;                                                                                      \
    H2() = default;                                                                              \
    H2(H x, H y) : x(x), y(y) {}                                                                 \
  };                                                                                             \
  SHIM_HALF_OPERATOR(H, H2, add, +)                                                              \
  SHIM_HALF_OPERATOR(H, H2, sub, -)                                                              \
  SHIM_HALF_OPERATOR(H, H2, mul, *)                                                              \
  SHIM_HALF_OPERATOR(H, H2, div, /)                                                              \
  SHIM_HALF_COMPARISON(H, eq, ==)                                                                \
  SHIM_HALF_COMPARISON(H, lt, <)                                                                 \
  SHIM_HALF_COMPARISON(H, le, <=)                                                                \
  SHIM_HALF_COMPARISON(H, gt, >)                                                                 \
  SHIM_HALF_COMPARISON(H, ge, >=)                                                                \
  SHIM_HALF_FUNCTION(H, H2, ceil)                                                                \
  SHIM_HALF_FUNCTION(H, H2, cos)                                                                 \
  SHIM_HALF_FUNCTION(H, H2, exp)                                                                 \
  SHIM_HALF_FUNCTION(H, H2, exp2)                                                                \
  SHIM_HALF_FUNCTION(H, H2, floor)                                                               \
  SHIM_HALF_FUNCTION(H, H2, log)                                                                 \
  SHIM_HALF_FUNCTION(H, H2, log2)                                                                \
  SHIM_HALF_FUNCTION(H, H2, rint)                                                                \
  SHIM_HALF_FUNCTION(H, H2, rsqrt)                                                               \
  SHIM_HALF_FUNCTION(H, H2, sin)                                                                 \
  SHIM_HALF_FUNCTION(H, H2, sqrt)                                                                \
  SHIM_HALF_FUNCTION(H, H2, tanh)                                                                \
  SHIM_HALF_FUNCTION(H, H2, trunc)                                                               \
  inline bool operator!=(H a, H b) { return !(a == b); }                                         \
  inline bool __hne(H a, H b) { return a < b || a > b; }                                         \
  inline bool __hisnan(H x) { return x != x; }                                                   \
  inline int __hisinf(H x) { return isinf(float(x)) ? (float(x) < 0 ? -1 : 1) : 0; }             \
  inline H operator-(H x) { return -float(x); }                                                  \
  inline H2 operator-(H2 v) { return {-v.x, -v.y}; }                                             \
  inline H hrcp(H x) { return H(1) / x; }                                                        \
  inline H __hneg(H x) { return -x; }                                                            \
  inline H __habs(H x) { return fabsf(x); }                                                      \
  inline H __hmax(H a, H b) { return fmaxf(a, b); }                                              \
  inline H __hmin(H a, H b) { return fminf(a, b); }                                              \
  inline H __hfma(H a, H b, H c) { return double(float(a)) * float(b) + float(c); }              \
  inline H2 __h2div(H2 a, H2 b) { return a / b; }                                                \
  inline H2 __hneg2(H2 v) { return -v; }                                                         \
  inline H2 __habs2(H2 v) { return {__habs(v.x), __habs(v.y)}; }                                 \
  inline H2 __hmax2(H2 a, H2 b) { return {__hmax(a.x, b.x), __hmax(a.y, b.y)}; }                 \
  inline H2 __hmin2(H2 a, H2 b) { return {__hmin(a.x, b.x), __hmin(a.y, b.y)}; }                 \
  inline H2 __hfma2(H2 a, H2 b, H2 c) { return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)}; } \
  inline H __float2##name(float x) { return x; }                                                 \
  inline H __float2##name##_rn(float x) { return x; }                                            \
  inline H __double2##name(double x) { return x; }                                               \
  inline H __int2##name##_rn(int x) { return x; }                                                \
  inline float __##name##2float(H x) { return x; }                                               \
  inline int __##name##2int_rn(H x) { return __float2int_rn(x); }                                \
  inline int __##name##2int_rz(H x) { return __float2int_rz(x); }                                \
  inline unsigned short __##name##_as_ushort(H x) { return x.__x; }                              \
  inline short __##name##_as_short(H x) { return x.__x; }                                        \
  inline H __ushort_as_##name(unsigned short bits) { return shim::bits_as<H>(bits); }            \
  inline H __short_as_##name(short bits) { return shim::bits_as<H>(bits); }                      \
  inline H2 make_##name##2(H x, H y) { return {x, y}; }                                          \
  inline H2 __halves2##name##2(H x, H y) { return {x, y}; }                                      \
  inline H2 __##name##2##name##2(H x) { return {x, x}; }                                         \
  inline H2 __float2##name##2_rn(float x) { return {x, x}; }                                     \
  inline H2 __floats2##name##2_rn(float x, float y) { return {x, y}; }                           \
  inline H2 __float22##name##2_rn(float2 v) { return {v.x, v.y}; }                               \
  inline float2 __##name##22float2(H2 v) { return {v.x, v.y}; }                                  \
  inline H __low2##name(H2 v) { return v.x; }                                                    \
  inline H __high2##name(H2 v) { return v.y; }                                                   \
  inline float __low2float(H2 v) { return v.x; }                                                 \
  inline float __high2float(H2 v) { return v.y; }                                                \
  inline H atomicAdd(H* total, H x) {                                                            \
    return shim::atomically(total, [=](H old) { return old + x; });                              \
  }                                                                                              \
  inline H2 atomicAdd(H2* total, H2 v) {                                                         \
    return shim::atomically(total, [=](H2 old) { return old + v; });                             \
  }
