// What CUDA C++ has without any #include, for the host's compiler.
#ifndef SHIM_BUILTINS
#define SHIM_BUILTINS

#include "device_math.h"
#include "intrinsics.h"
#include "runtime.h"
#include "vectors.h"

#define __global__
#define __device__
#define __host__
#define __constant__
#define __managed__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __maxnreg__(...)
#define __cluster_dims__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(condition) void(0)
#define NULL nullptr
#define SHIM_EXPORT __attribute__((visibility("default")))

using ptrdiff_t = long;

namespace shim {

// A constant need not be aligned, and lies outside every buffer that the checks know.
template <class T>
__attribute__((no_sanitize_address)) T parameter(const void* bytes) {
  union Unmade {
    Unmade() {}
    T value;
  } copy;
  __builtin_memcpy(static_cast<void*>(&copy), bytes, sizeof(T));
  return copy.value;
}

// Calls a kernel with parameters given as cuLaunchKernel takes them.
template <class... Parameters>
__attribute__((no_sanitize_address)) void call(void (*kernel)(Parameters...), void** parameters) {
  struct InOrder {  // Braces evaluate from left to right.
    InOrder(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); }
  };
  InOrder{kernel, parameter<Parameters>(*parameters++)...};
}

}  // namespace shim

#endif
