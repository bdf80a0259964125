#pragma once

#define SHIM_COMPLEX(C, T, f)                                                             \
  using C = T##2;                                                                         \
  inline C make_##C(T re, T im) { return {re, im}; }                                      \
  inline T cuCreal##f(C z) { return z.x; }                                                \
  inline T cuCimag##f(C z) { return z.y; }                                                \
  inline T cuCabs##f(C z) { return hypot(z.x, z.y); }                                     \
  inline C cuConj##f(C z) { return {z.x, -z.y}; }                                         \
  inline C cuCadd##f(C a, C b) { return {a.x + b.x, a.y + b.y}; }                         \
  inline C cuCsub##f(C a, C b) { return {a.x - b.x, a.y - b.y}; }                         \
  inline C cuCmul##f(C a, C b) { return {a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x}; } \
  inline C cuCfma##f(C a, C b, C c) { return cuCadd##f(cuCmul##f(a, b), c); }             \
  inline C cuCdiv##f(C a, C b) {                                                          \
    const T size = cuCabs##f(b);                                                          \
    return cuCmul##f({a.x / size, a.y / size}, {b.x / size, -b.y / size});                \
  }
SHIM_COMPLEX(cuFloatComplex, float, f)
SHIM_COMPLEX(cuDoubleComplex, double, )

using cuComplex = cuFloatComplex;
inline cuComplex make_cuComplex(float re, float im) { return {re, im}; }
inline cuDoubleComplex cuComplexFloatToDouble(cuComplex z) { return {z.x, z.y}; }
inline cuComplex cuComplexDoubleToFloat(cuDoubleComplex z) { return {float(z.x), float(z.y)}; }
