// CUDA's barriers, warp functions, atomics and integer intrinsics.
#pragma once

#include "device_math.h"
#include "runtime.h"

constexpr int warpSize = shim::kWarp;

inline void __syncthreads(int line = __builtin_LINE()) { shim_barrier(false, line); }
inline int __syncthreads_count(int vote, int line = __builtin_LINE()) {
  return shim_barrier(vote, line);
}
inline int __syncthreads_or(int vote, int line = __builtin_LINE()) {
  return shim_barrier(vote, line) != 0;
}
inline int __syncthreads_and(int vote, int line = __builtin_LINE()) {
  return shim_barrier(!vote, line) == 0;
}

// Only one thread runs at a time, so these need only stop the compiler.
inline void __threadfence() { __asm__ volatile("" ::: "memory"); }
inline void __threadfence_block() { __threadfence(); }
inline void __threadfence_system() { __threadfence(); }
inline void __nanosleep(unsigned) { __threadfence(); }
[[noreturn]] inline void __trap() { shim_fail("calls __trap()"); }

namespace shim {

template <class T>
struct Same {
  using Type = T;
};
// A parameter of this type is converted to T, and takes no part in deducing it.
template <class T>
using As = typename Same<T>::Type;

template <class To, class From>
To bits_as(From x) {
  To result{};
  __builtin_memcpy(static_cast<void*>(&result), &x,
                   sizeof x < sizeof result ? sizeof x : sizeof result);
  return result;
}

template <class T>
T shuffle(unsigned mask, T value, unsigned source) {
  unsigned long long words[(sizeof(T) + 7) / 8] = {};
  __builtin_memcpy(words, &value, sizeof value);
  for (auto& word : words) word = shim_shuffle(mask, word, source);
  __builtin_memcpy(static_cast<void*>(&value), words, sizeof value);
  return value;
}

// Joins the values of the lanes in `mask` that have not exited, in order.
template <class T, class Result, class Join>
Result fold_lanes(unsigned mask, T value, Result result, Join join) {
  for (unsigned rest = shim_ballot(mask, true); rest; rest &= rest - 1) {
    result = join(result, shuffle(mask, value, __builtin_ctz(rest)), __builtin_ctz(rest));
  }
  return result;
}

// A thread may lose its turn between the load and the store.
template <class T, class Update>
T atomically(T* place, Update update) {
  __threadfence();
  T old = *place, next;
  do {
    next = update(old);
  } while (!shim_compare_and_swap(place, &old, &next, sizeof(T)));
  return old;
}

}  // namespace shim

inline void __syncwarp(unsigned mask = ~0u) { shim_ballot(mask, false); }
inline unsigned __activemask(int line = __builtin_LINE()) { return shim_active_mask(line); }
inline unsigned __ballot_sync(unsigned mask, int vote) { return shim_ballot(mask, vote); }
inline int __any_sync(unsigned mask, int vote) { return shim_ballot(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return shim_ballot(mask, !vote) == 0; }
inline int __uni_sync(unsigned mask, int vote) {
  return __all_sync(mask, vote) | !__any_sync(mask, vote);
}

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  return shim::shuffle(mask, value, (shim_lane() & -width) | (source & (width - 1)));
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  const unsigned lane = shim_lane();
  return shim::shuffle(mask, value, lane % width < delta % 32 ? lane : lane - delta % 32);
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  const unsigned lane = shim_lane();
  return shim::shuffle(mask, value, lane % width + delta % 32 < width ? lane + delta % 32 : lane);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flipped, int width = 32) {
  const unsigned lane = shim_lane(), source = lane ^ (flipped & 31);
  return shim::shuffle(mask, value, source > (lane | (width - 1)) ? lane : source);
}

template <class T>
unsigned __match_any_sync(unsigned mask, T value) {
  const auto bits = shim::bits_as<unsigned long long>(value);
  return shim::fold_lanes(mask, bits, 0u, [=](unsigned lanes, auto other, int lane) {
    return lanes | unsigned(other == bits) << lane;
  });
}

template <class T>
unsigned __match_all_sync(unsigned mask, T value, int* all_match) {
  const unsigned present = shim_ballot(mask, true);
  return (*all_match = __match_any_sync(mask, value) == present) ? mask : 0;
}

#define SHIM_REDUCE(name, T, joined)                                                              \
  inline T __reduce_##name##_sync(unsigned mask, T value) {                                       \
    const int first = __builtin_ctz(shim_ballot(mask, true));                                     \
    return shim::fold_lanes(mask, value, value,                                                   \
                            [=](T a, T b, int lane) -> T { return lane == first ? b : joined; }); \
  }
SHIM_REDUCE(add, int, a + b)
SHIM_REDUCE(add, unsigned, a + b)
SHIM_REDUCE(min, int, min(a, b))
SHIM_REDUCE(min, unsigned, min(a, b))
SHIM_REDUCE(max, int, max(a, b))
SHIM_REDUCE(max, unsigned, max(a, b))
SHIM_REDUCE(and, unsigned, (a & b))
SHIM_REDUCE(or, unsigned, a | b)
SHIM_REDUCE(xor, unsigned, a ^ b)

// Overloads and not templates, so that a user may add the types that CUDA lacks.
#define SHIM_SCOPED(name, T, next)                                    \
  inline T name(T* place, T x) {                                      \
    return shim::atomically(place, [=](T old) -> T { return next; }); \
  }
#define SHIM_ATOMIC(name, T, next) \
  SHIM_SCOPED(name, T, next) SHIM_SCOPED(name##_block, T, next) SHIM_SCOPED(name##_system, T, next)
#define SHIM_CAS(name, T)                                                             \
  inline T name(T* place, T expected, T x) {                                          \
    return shim::atomically(place, [=](T old) { return old == expected ? x : old; }); \
  }
#define SHIM_INTEGER_ATOMICS(T)          \
  SHIM_ATOMIC(atomicAdd, T, old + x)     \
  SHIM_ATOMIC(atomicExch, T, x)          \
  SHIM_ATOMIC(atomicMin, T, min(old, x)) \
  SHIM_ATOMIC(atomicMax, T, max(old, x)) \
  SHIM_ATOMIC(atomicAnd, T, (old & x))   \
  SHIM_ATOMIC(atomicOr, T, old | x)      \
  SHIM_ATOMIC(atomicXor, T, old ^ x)     \
  SHIM_CAS(atomicCAS, T) SHIM_CAS(atomicCAS_block, T) SHIM_CAS(atomicCAS_system, T)
SHIM_INTEGER_ATOMICS(int)
SHIM_INTEGER_ATOMICS(unsigned)
SHIM_INTEGER_ATOMICS(unsigned long long)
SHIM_CAS(atomicCAS, unsigned short)
SHIM_ATOMIC(atomicSub, int, old - x)
SHIM_ATOMIC(atomicSub, unsigned, old - x)
SHIM_ATOMIC(atomicMin, long long, min(old, x))
SHIM_ATOMIC(atomicMax, long long, max(old, x))
SHIM_ATOMIC(atomicInc, unsigned, old >= x ? 0 : old + 1)
SHIM_ATOMIC(atomicDec, unsigned, old == 0 || old > x ? x : old - 1)
SHIM_ATOMIC(atomicAdd, float, old + x)
SHIM_ATOMIC(atomicAdd, double, old + x)
SHIM_ATOMIC(atomicExch, float, x)

#define SHIM_LOAD(name)             \
  template <class T>                \
  T name(const T* place) {          \
    return __threadfence(), *place; \
  }
#define SHIM_STORE(name)                   \
  template <class T>                       \
  void name(T* place, shim::As<T> value) { \
    *place = value;                        \
  }
SHIM_LOAD(__ldg)
SHIM_LOAD(__ldca)
SHIM_LOAD(__ldcg)
SHIM_LOAD(__ldcs)
SHIM_LOAD(__ldcv)
SHIM_LOAD(__ldlu)
SHIM_STORE(__stcg)
SHIM_STORE(__stcs)
SHIM_STORE(__stwb)
SHIM_STORE(__stwt)

inline int __float_as_int(float x) { return shim::bits_as<int>(x); }
inline unsigned __float_as_uint(float x) { return shim::bits_as<unsigned>(x); }
inline float __int_as_float(int x) { return shim::bits_as<float>(x); }
inline float __uint_as_float(unsigned x) { return shim::bits_as<float>(x); }
inline long long __double_as_longlong(double x) { return shim::bits_as<long long>(x); }
inline double __longlong_as_double(long long x) { return shim::bits_as<double>(x); }
inline int __double2loint(double x) { return __double_as_longlong(x); }
inline int __double2hiint(double x) { return __double_as_longlong(x) >> 32; }
inline double __hiloint2double(int high, int low) {
  return __longlong_as_double(1ull * high << 32 | unsigned(low));
}

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __mulhi(int a, int b) { return 1ll * a * b >> 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }
inline long long __mul64hi(long long a, long long b) { return __int128(a) * b >> 64; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}
inline int __mul24(int a, int b) { return (a << 8 >> 8) * (b << 8 >> 8); }
inline unsigned __umul24(unsigned a, unsigned b) { return (a & 0xffffff) * (b & 0xffffff); }
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return (1ull * high << 32 | low) << shift % 32 >> 32;
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return (1ull * high << 32 | low) >> shift % 32;
}

inline unsigned long long __brevll(unsigned long long x) {
  unsigned long long reversed = 0;
  for (int bit = 0; bit < 64; ++bit) reversed = reversed << 1 | (x >> bit & 1);
  return reversed;
}
inline unsigned __brev(unsigned x) { return __brevll(x) >> 32; }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) {
    result |= ((1ull * high << 32 | low) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  }
  return result;
}
