#include "loaded_kernel.h"

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

namespace tenferro {
namespace {

using std::to_string;

constexpr size_t kPortableClusterBlocks = 8;

CUmodule LoadModule(const KernelImage& given) {
  // The copy aligns the image, which an attribute's bytes need not be, and ends PTX with a zero.
  const std::string image(given.content);
  char log[4096] = {};
  CUjit_option options[] = {CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
  void* values[] = {log, reinterpret_cast<void*>(sizeof log - 1)};
  CUmodule module = nullptr;
  const CUresult status =
      TENFERRO_CU(cuModuleLoadDataEx)(&module, image.c_str(), 2, options, values);
  if (status == CUDA_ERROR_NO_BINARY_FOR_GPU) {
    throw std::invalid_argument(
        "the kernel was compiled for " + std::string(given.arch) +
        ", which this GPU cannot run. Export or lower the program again on this kind of GPU. If "
        "this process has GPUs of several kinds, choose one kind with CUDA_VISIBLE_DEVICES.");
  }
  if (status != CUDA_SUCCESS && log[0] != '\0') {
    throw std::invalid_argument(std::string("the driver refused the kernel:\n") + log);
  }
  Check(status, "load the kernel's image");
  return module;
}

// A launch as the driver takes it.
class Configuration {
 public:
  Configuration(const LaunchShape& shape, CUstream stream)
      : config_{shape.grid[0],  shape.grid[1],      shape.grid[2], shape.block[0], shape.block[1],
                shape.block[2], shape.shared_bytes, stream,        attributes_,    0} {
    if (shape.cooperative) Add(CU_LAUNCH_ATTRIBUTE_COOPERATIVE).cooperative = 1;
    if (shape.cluster[0] != 0) {
      Add(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).clusterDim = {shape.cluster[0], shape.cluster[1],
                                                               shape.cluster[2]};
    }
  }
  Configuration(const Configuration&) = delete;

  const CUlaunchConfig* get() const { return &config_; }

 private:
  CUlaunchAttributeValue& Add(CUlaunchAttributeID id) {
    attributes_[config_.numAttrs].id = id;
    return attributes_[config_.numAttrs++].value;
  }

  CUlaunchAttribute attributes_[2] = {};
  CUlaunchConfig config_;
};

}  // namespace

void LaunchShape::MakeResident(const DeviceInfo& device) {
  constexpr unsigned kLeastBlocks = 4;  // As in _plan/linalg/teams.py.
  const unsigned blocks = std::min<unsigned>(grid[0], device.sm_count);
  Require(blocks >= std::min(grid[0], kLeastBlocks),
          "a decomposition needs four multiprocessors, and this process may use fewer");
  grid[0] = blocks, cooperative = true;
}

LoadedKernel::LoadedKernel(const KernelImage& image)
    : module_(LoadModule(image)), image_bytes_(image.content.size()) {
  const std::string name(image.name);
  Check(TENFERRO_CU(cuModuleGetFunction)(&function_, module_.get(), name.c_str()),
        ("find the kernel '" + name + "'").c_str());
  if (image.carve_out != 0) {
    Check(TENFERRO_CU(cuFuncSetAttribute)(
              function_, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, image.carve_out),
          "divide the L1 cache and shared memory");
  }
}

void LoadedKernel::Reserve(const DeviceInfo& device, size_t shared_bytes) {
  const std::lock_guard lock(reserving_);
  if (shared_bytes <= reserved_bytes_) return;
  const size_t declared = Attribute(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES);
  if (shared_bytes + declared > static_cast<size_t>(device.shared_memory_limit)) {
    throw std::invalid_argument("shared_bytes is " + to_string(shared_bytes) +
                                " and the kernel declares " + to_string(declared) + " more, but " +
                                device.name + " allows a block " +
                                to_string(device.shared_memory_limit) + " in all");
  }
  Check(TENFERRO_CU(cuFuncSetAttribute)(function_, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                        static_cast<int>(shared_bytes)),
        "reserve the kernel's shared memory");
  reserved_bytes_ = shared_bytes;
}

int LoadedKernel::Attribute(CUfunction_attribute attribute) const {
  int value = 0;
  Check(TENFERRO_CU(cuFuncGetAttribute)(&value, attribute, function_), "query the kernel");
  return value;
}

void LoadedKernel::CheckShape(const DeviceInfo& device, const LaunchShape& shape) const {
  const size_t threads = LaunchShape::Volume(shape.block);
  const size_t most = Attribute(CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
  if (threads > most) {
    throw std::invalid_argument("block has " + to_string(threads) +
                                " threads, but the kernel's registers and launch bounds allow " +
                                to_string(most));
  }
  if (LaunchShape::Volume(shape.grid) == 0) return;
  if (shape.cooperative) CheckCooperative(device, shape);
  if (shape.cluster[0] != 0) CheckCluster(device, shape);
}

void LoadedKernel::CheckCooperative(const DeviceInfo& device, const LaunchShape& shape) const {
  Require(device.Attribute(CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH),
          "cooperative is set, but this device has no cooperative launch");
  int per_sm = 0;
  Check(TENFERRO_CU(cuOccupancyMaxActiveBlocksPerMultiprocessor)(
            &per_sm, function_, LaunchShape::Volume(shape.block), shape.shared_bytes),
        "find how many blocks the device holds");
  const size_t blocks = LaunchShape::Volume(shape.grid), most = per_sm * device.sm_count;
  if (blocks > most) {
    throw std::invalid_argument("a cooperative grid must fit the device at once: grid has " +
                                to_string(blocks) + " blocks, and " + device.name + " holds " +
                                to_string(most) + " of this kernel");
  }
}

void LoadedKernel::CheckCluster(const DeviceInfo& device, const LaunchShape& shape) const {
  Require(device.Attribute(CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH),
          "cluster is set, but this device has no clusters; they need sm_90 or newer");
  const size_t blocks = LaunchShape::Volume(shape.cluster);
  if (blocks > kPortableClusterBlocks) {
    Check(TENFERRO_CU(cuFuncSetAttribute)(function_,
                                          CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1),
          "allow a large cluster");
  }
  int clusters = 0;
  const CUresult status = TENFERRO_CU(cuOccupancyMaxActiveClusters)(
      &clusters, function_, Configuration(shape, nullptr).get());
  if (status != CUDA_SUCCESS || clusters == 0) {
    throw std::invalid_argument("cluster has " + to_string(blocks) + " blocks, which " +
                                device.name + " cannot run together for this kernel");
  }
}

void LoadedKernel::Launch(const LaunchShape& shape, void** parameters, CUstream stream) const {
  if (LaunchShape::Volume(shape.grid) == 0) return;
  Check(TENFERRO_CU(cuLaunchKernelEx)(Configuration(shape, stream).get(), function_, parameters,
                                      nullptr),
        "launch the kernel");
}

}  // namespace tenferro
