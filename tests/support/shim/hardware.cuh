// Stands in for tenferro_jax/_kernels/core/hardware.cuh, so that the host compiler takes the
// kernels.
#ifndef TF_INLINE

#include <math.h>
#include <string.h>

#define TF_INLINE inline
#define TF_KERNEL(threads, blocks_per_sm) void
#define TF_CLUSTER(blocks)
#define TF_OCCUPANCY_PERCENT 100
#define __grid_constant__

struct Index {
  unsigned x, y, z;
};

// Defined in runtime.cc.
extern "C" {
extern Index threadIdx, blockIdx, gridDim;
extern char* shim_shared_memory;
void __syncthreads();
bool __syncthreads_or(bool vote);
void shim_copy_async(void* shared, const void* global, unsigned bytes, bool valid);
void shim_commit_copies();
void shim_yield();
char* shim_shared_memory_of(unsigned rank);
void shim_sync_cluster();
void shim_note_progress();
void shim_fail(const char* why);
void shim_wait_for_copies(unsigned pending);
void shim_mma(double* c[4], double a0, double a1, double b);
double shim_shuffle(double x, unsigned lane);
}

inline unsigned __umulhi(unsigned a, unsigned b) { return (1ull * a * b) >> 32; }

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline unsigned min(unsigned a, unsigned b) { return a < b ? a : b; }
inline unsigned max(unsigned a, unsigned b) { return a < b ? b : a; }

inline float rsqrt(float x) { return 1 / sqrt(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline void sincos(float x, float* sine, float* cosine) { sincosf(x, sine, cosine); }

// Only one thread runs at a time.
inline void __threadfence() {}

template <class Integer>
Integer atomicAdd(Integer* total, Integer x) {
  return (*total += x) - x;
}

inline unsigned atomicMax(unsigned* most, unsigned x) {
  const unsigned old = *most;
  *most = max(old, x);
  return old;
}

namespace tenferro {

inline char* shared_memory() { return shim_shared_memory; }

template <bool WholeLine = false, class T>
void copy_async(T* shared, const T* global, bool valid) {
  shim_copy_async(shared, global, sizeof(T), valid);
}

inline void prefetch(const void*) {}
inline void release_increment(unsigned* counter) { ++*counter; }

inline void store_relaxed(unsigned long long* to, unsigned long long first,
                          unsigned long long second) {
  to[0] = first;
  shim_note_progress(), shim_yield();
  to[1] = second;
  shim_note_progress();
}

inline void load_relaxed(const unsigned long long* from, unsigned long long& first,
                         unsigned long long& second) {
  first = from[0], second = from[1];
}

template <class T>
inline T* in_block(T* shared, unsigned rank) {
  const auto offset = reinterpret_cast<char*>(shared) - shim_shared_memory;
  return reinterpret_cast<T*>(shim_shared_memory_of(rank) + offset);
}

inline void __syncwarp() { shim_shuffle(0, 0); }

inline void sync_cluster() { shim_sync_cluster(); }

inline void let_others_run() { shim_yield(); }

// Such blocks run one after another, so a count that is not there yet never comes.
inline void acquire_wait(const unsigned* counter, unsigned count) {
  if (*counter < count) shim_fail("a block waits for a count that is never reached");
}

inline void commit_copies() { shim_commit_copies(); }

template <int Pending>
void wait_for_copies() {
  shim_wait_for_copies(Pending);
}

template <class T>
T load_with_line(const T* global) {
  return *global;
}

template <unsigned Count>
unsigned opaque(unsigned index) {
  return index;
}

inline unsigned unhoisted_thread_index() { return threadIdx.x; }
inline unsigned warp_uniform(unsigned x) { return x; }
inline double shuffle(double x, unsigned lane) { return shim_shuffle(x, lane); }
inline float shuffle(float x, unsigned lane) { return shim_shuffle(x, lane); }
inline double unpaired(double x) { return x; }

inline float from_float16(unsigned short bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float size = exponent == 31  ? (fraction ? NAN : INFINITY)
                     : exponent == 0 ? ldexpf(fraction, -24)
                                     : ldexpf(1024 + fraction, exponent - 25);
  return bits >> 15 ? -size : size;
}

inline unsigned short to_float16(float x) {
  if (x != x) return 0x7fff;
  const unsigned sign = signbit(x) ? 0x8000 : 0;
  if (fabsf(x) >= 65520) return sign | 0x7c00;
  const int exponent = fabsf(x) < 0x1p-14f ? -14 : ilogbf(x);
  return sign | ((exponent + 14 << 10) + int(nearbyintf(ldexpf(fabsf(x), 10 - exponent))));
}

class Barrier {
 public:
  void init(unsigned threads) { *this = Barrier(threads); }

  void arrive() {
    if (++arrived_ == threads_) arrived_ = 0, ++phase_;
    shim_note_progress();
  }

  void arrive_after_copies() {
    commit_copies();
    wait_for_copies<0>();
    arrive();
  }

  void wait_for(unsigned phase) {
    while (phase_ % 2 == phase % 2) shim_yield();
    if (phase_ != phase + 1) shim_fail("a thread waits for a phase that is not the latest");
  }

 private:
  explicit Barrier(unsigned threads) : threads_(threads) {}

  unsigned short threads_, arrived_ = 0;
  unsigned phase_ = 0;
};

inline void mma_16x8x4(double& c0, double& c1, double& c2, double& c3, double a0, double a1,
                       double b) {
  double* c[] = {&c0, &c1, &c2, &c3};
  shim_mma(c, a0, a1, b);
}

template <bool BFloat16>
void mma_16x8x8(float& c0, float& c1, float& c2, float& c3, unsigned a0, unsigned a1, unsigned b) {
  double c[] = {c0, c1, c2, c3};
  for (unsigned shift = 0; shift < 32; shift += 16) {
    const auto half = [&](unsigned pair) {
      float value;
      const unsigned bits = pair >> shift << 16;
      memcpy(&value, &bits, sizeof value);
      return BFloat16 ? value : from_float16(bits >> 16);
    };
    mma_16x8x4(c[0], c[1], c[2], c[3], half(a0), half(a1), half(b));
  }
  c0 = c[0], c1 = c[1], c2 = c[2], c3 = c[3];
}

}  // namespace tenferro

// Calls a kernel with parameters given as cuLaunchKernel takes them.
template <class... Parameters>
void shim_call(void (*kernel)(Parameters...), void** parameters) {
  struct InOrder {  // Braces evaluate from left to right.
    InOrder(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); }
  };
  InOrder{kernel, *static_cast<Parameters*>(*parameters++)...};
}

#endif
