// CUDA's vector types, with its alignments.
#pragma once

#include "runtime.h"

#define SHIM_TRIPLE(name, T) \
  struct name##3 { T x, y, z; };

#define SHIM_ALIGNED(name, T)                                                   \
  struct name##1 { T x; };                                                      \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                            \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  inline name##1 make_##name##1(T x) { return {x}; }                            \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                    \
  inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }            \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }

#define SHIM_VECTORS(name, T) SHIM_TRIPLE(name, T) SHIM_ALIGNED(name, T)

SHIM_VECTORS(char, signed char)
SHIM_VECTORS(uchar, unsigned char)
SHIM_VECTORS(short, short)
SHIM_VECTORS(ushort, unsigned short)
SHIM_VECTORS(int, int)
SHIM_ALIGNED(uint, unsigned)
SHIM_VECTORS(long, long)
SHIM_VECTORS(ulong, unsigned long)
SHIM_VECTORS(longlong, long long)
SHIM_VECTORS(ulonglong, unsigned long long)
SHIM_VECTORS(float, float)
SHIM_VECTORS(double, double)
