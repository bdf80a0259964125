// A handler reports a failure by throwing: std::invalid_argument for the caller's mistakes, and
// anything else for the rest. An exception that reached XLA would take the process down.
#pragma once

#include <exception>
#include <new>
#include <stdexcept>

#include "xla/ffi/api/ffi.h"

namespace tenferro {

namespace ffi = xla::ffi;

inline void Require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// Runs `body`, and turns whatever it throws into an error.
template <class Body>
ffi::Error Guarded(Body&& body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error(ffi::ErrorCode::kInvalidArgument, error.what());
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "out of host memory");
  } catch (const std::exception& error) {
    return ffi::Error(ffi::ErrorCode::kInternal, error.what());
  } catch (...) {
    return ffi::Error(ffi::ErrorCode::kInternal, "unknown C++ exception");
  }
}

}  // namespace tenferro
