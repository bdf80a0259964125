// Our own handlers. docs/architecture.md describes their payloads.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <stdexcept>
#include <string>

#include "tenferro/handler.h"

namespace tenferro {

Target LaunchTarget();
Target GemmTarget();
Target StreamTarget();
Target ExportTarget();

// The stream on which StreamTarget last ran on a device, or null.
CUstream LastStream(int ordinal);

// Gives the next call of ExportTarget on a stream its source.
void Offer(CUstream stream, CUdeviceptr address);

// Exported programs hold payloads, so a handler reads every version from 1 to its `newest`.
inline int64_t PayloadVersion(const Call& call, int64_t newest) {
  const auto version = call.Attribute<int64_t>("version");
  if (version < 1 || version > newest) {
    throw std::invalid_argument(
        "the program holds a call of payload version " + std::to_string(version) +
        ", and this tenferro-jax reads up to version " + std::to_string(newest) +
        ". Upgrade tenferro-jax, or lower the program again.");
  }
  return version;
}

}  // namespace tenferro
