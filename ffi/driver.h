// The part of the CUDA driver API that the handlers use.
#pragma once

#include <cuda.h>

#include "shared_library.h"

namespace tenferro {

// cuda.h maps some names to versioned symbols, so the name is expanded before it is quoted.
#define TENFERRO_QUOTE(symbol) #symbol
#define TENFERRO_DRIVER_FUNCTION(name) decltype(::name)* const name = library[TENFERRO_QUOTE(name)]

struct Driver {
  static const Driver& Get();

  const SharedLibrary library{"libcuda.so.1", "Install an NVIDIA driver that supports CUDA 13."};
  TENFERRO_DRIVER_FUNCTION(cuCtxGetCurrent);
  TENFERRO_DRIVER_FUNCTION(cuCtxGetId);
  TENFERRO_DRIVER_FUNCTION(cuCtxPopCurrent);
  TENFERRO_DRIVER_FUNCTION(cuCtxPushCurrent);
  TENFERRO_DRIVER_FUNCTION(cuFuncSetAttribute);
  TENFERRO_DRIVER_FUNCTION(cuGetErrorName);
  TENFERRO_DRIVER_FUNCTION(cuGetErrorString);
  TENFERRO_DRIVER_FUNCTION(cuLaunchKernel);
  TENFERRO_DRIVER_FUNCTION(cuMemsetD8Async);
  TENFERRO_DRIVER_FUNCTION(cuModuleGetFunction);
  TENFERRO_DRIVER_FUNCTION(cuModuleLoadData);
  TENFERRO_DRIVER_FUNCTION(cuModuleUnload);
  TENFERRO_DRIVER_FUNCTION(cuStreamGetCtx);
};

#undef TENFERRO_DRIVER_FUNCTION
#undef TENFERRO_QUOTE

// Throws unless `status` is success. `action` completes the sentence "could not ...".
void Check(CUresult status, const char* action);

}  // namespace tenferro
