// A kernel on the device, and the launches that it allows.
#pragma once

#include <cuda.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>

#include "tenferro/handler.h"

namespace tenferro {

struct LaunchShape {
  using Dimensions = std::array<unsigned, 3>;

  Dimensions grid;
  Dimensions block;
  Dimensions cluster = {};  // zeros for none
  unsigned shared_bytes;
  bool cooperative = false;

  // For a kernel that shares out its work among however many blocks there are, and whose blocks
  // wait for each other. It gets at most one on each multiprocessor, all resident at once.
  void MakeResident(const DeviceInfo& device);

  static size_t Volume(const Dimensions& extents) {
    return size_t{extents[0]} * extents[1] * extents[2];
  }
};

struct KernelImage {
  std::string_view content;  // a cubin, or PTX
  std::string_view name, arch;
  int carve_out;  // percent; 0 leaves it to the driver
};

class LoadedKernel {
 public:
  static constexpr CacheLimits kCache{"kernels", 256, 64 << 20};

  explicit LoadedKernel(const KernelImage& image);

  size_t bytes() const { return image_bytes_; }

  // Lets launches ask for so much shared memory from now on.
  void Reserve(const DeviceInfo& device, size_t shared_bytes);
  size_t reserved_bytes() const { return reserved_bytes_; }

  // Throws unless the device can run such a launch.
  void CheckShape(const DeviceInfo& device, const LaunchShape& shape) const;

  void Launch(const LaunchShape& shape, void** parameters, CUstream stream) const;

 private:
  struct Unload {
    void operator()(CUmodule module) const { TENFERRO_CU(cuModuleUnload)(module); }
  };

  int Attribute(CUfunction_attribute attribute) const;
  void CheckCooperative(const DeviceInfo& device, const LaunchShape& shape) const;
  void CheckCluster(const DeviceInfo& device, const LaunchShape& shape) const;

  std::unique_ptr<CUmod_st, Unload> module_;
  CUfunction function_ = nullptr;
  size_t image_bytes_;
  std::atomic<size_t> reserved_bytes_ = 0;
  std::mutex reserving_;
};

}  // namespace tenferro
