// The CUDA driver, loaded on first use so that building and importing need none.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <stdexcept>
#include <string>

#include "tenferro/shared_library.h"

// Any function of cuda.h, looked up once: TENFERRO_CU(cuMemsetD8Async)(address, 0, bytes, stream).
#define TENFERRO_CU(name)                                                                  \
  ([] {                                                                                    \
    static decltype(::name)* const function = ::tenferro::Driver()[TENFERRO_QUOTE_(name)]; \
    return function;                                                                       \
  }())
// cuda.h maps some names to versioned symbols, so the name is expanded before it is quoted.
#define TENFERRO_QUOTE_(symbol) #symbol

namespace tenferro {

inline const SharedLibrary& Driver() {
  // Like every global of these headers it is never destroyed: XLA may outlive static destructors.
  static const auto* const driver =
      new SharedLibrary("libcuda.so.1", "Install an NVIDIA driver that supports CUDA 13.");
  return *driver;
}

// Throws unless `status` is success. `action` completes the sentence "could not ...".
inline void Check(CUresult status, const char* action) {
  if (status == CUDA_SUCCESS) return;
  const char* name = nullptr;
  const char* meaning = nullptr;
  TENFERRO_CU(cuGetErrorName)(status, &name);
  TENFERRO_CU(cuGetErrorString)(status, &meaning);
  throw std::runtime_error(std::string("could not ") + action + ": " +
                           (name ? name : "CUDA error " + std::to_string(status)) + " (" +
                           (meaning ? meaning : "no description") + ")");
}

// Makes a context current for as long as it lives.
class ScopedContext {
 public:
  explicit ScopedContext(CUcontext context) {
    CUcontext current = nullptr;
    Check(TENFERRO_CU(cuCtxGetCurrent)(&current), "read the current context");
    if (current == context) return;
    Check(TENFERRO_CU(cuCtxPushCurrent)(context), "enter the device's context");
    pushed_ = true;
  }
  ~ScopedContext() {
    CUcontext popped = nullptr;
    if (pushed_) TENFERRO_CU(cuCtxPopCurrent)(&popped);
  }
  ScopedContext(const ScopedContext&) = delete;
  ScopedContext& operator=(const ScopedContext&) = delete;

 private:
  bool pushed_ = false;
};

// Device memory outside XLA's pool, for a cached resource to own.
class DeviceMemory {
 public:
  explicit DeviceMemory(size_t bytes) : bytes_(bytes) {
    if (bytes > 0) Check(TENFERRO_CU(cuMemAlloc)(&address_, bytes), "allocate device memory");
  }
  ~DeviceMemory() {
    if (bytes_ > 0) TENFERRO_CU(cuMemFree)(address_);
  }
  DeviceMemory(const DeviceMemory&) = delete;
  DeviceMemory& operator=(const DeviceMemory&) = delete;

  CUdeviceptr address() const { return address_; }
  size_t bytes() const { return bytes_; }
  template <class T>
  T* data() const {
    return reinterpret_cast<T*>(address_);
  }

 private:
  CUdeviceptr address_ = 0;
  size_t bytes_;
};

}  // namespace tenferro
