// A GPU's facts and its resource caches.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tenferro/driver.h"
#include "tenferro/resource_cache.h"

namespace tenferro {

struct DeviceInfo {
  CUdevice ordinal;
  std::string name;
  CUuuid uuid;
  int compute_capability;  // 90 for sm_90
  size_t total_memory;
  int sm_count;
  int shared_memory_limit;  // bytes for one block

  int Attribute(CUdevice_attribute attribute) const {
    int value = 0;
    Check(TENFERRO_CU(cuDeviceGetAttribute)(&value, attribute, ordinal), "query the device");
    return value;
  }
};

namespace internal {

// One for each CUDA context, for the life of the process.
class Device {
 public:
  static Device& Of(CUstream stream) {
    CUcontext context = nullptr;
    unsigned long long id = 0;  // Unlike a context's address, never reused.
    Check(TENFERRO_CU(cuStreamGetCtx)(stream, &context), "find the context of XLA's stream");
    Check(TENFERRO_CU(cuCtxGetId)(context, &id), "identify the context of XLA's stream");
    const std::lock_guard lock(registry().mutex);
    return registry().devices.try_emplace(id, context).first->second;
  }

  // Every cache of this extension, with its device's ordinal.
  static std::vector<std::pair<int, ResourceCache*>> Caches() {
    std::vector<std::pair<int, ResourceCache*>> all;
    const std::lock_guard lock(registry().mutex);
    for (auto& [id, device] : registry().devices) {
      for (auto& [type, cache] : device.caches_) all.emplace_back(device.info_.ordinal, &cache);
    }
    return all;
  }

  explicit Device(CUcontext context) : context_(context) {
    const ScopedContext entered(context);
    char name[256] = {};
    Check(TENFERRO_CU(cuCtxGetDevice)(&info_.ordinal), "find the context's device");
    Check(TENFERRO_CU(cuDeviceGetName)(name, sizeof name - 1, info_.ordinal), "query the device");
    Check(TENFERRO_CU(cuDeviceGetUuid)(&info_.uuid, info_.ordinal), "query the device");
    Check(TENFERRO_CU(cuDeviceTotalMem)(&info_.total_memory, info_.ordinal), "query the device");
    info_.name = name;
    info_.compute_capability = 10 * info_.Attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                               info_.Attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    info_.sm_count = info_.Attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
    info_.shared_memory_limit =
        info_.Attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  }

  CUcontext context() const { return context_; }
  const DeviceInfo& info() const { return info_; }

  template <class T, class... Arguments>
  std::shared_ptr<T> Cached(std::string_view key, Arguments&&... arguments) {
    return std::static_pointer_cast<T>(CacheOf<T>().FindOrMake(key, [&] {
      const auto object = Make<T>(std::forward<Arguments>(arguments)...);
      return ResourceCache::Resource{object, object->bytes()};
    }));
  }

  // An object that is destroyed with this context current, whichever thread lets go of it last.
  template <class T, class... Arguments>
  std::shared_ptr<T> Make(Arguments&&... arguments) {
    return {new T(std::forward<Arguments>(arguments)...), [context = context_](T* object) {
              try {
                const ScopedContext entered(context);
                delete object;
              } catch (const std::exception&) {
                // The driver has shut down with the process, and taken the resource along.
              }
            }};
  }

 private:
  struct Registry {
    std::mutex mutex;  // guards each device's table of caches too
    std::map<unsigned long long, Device> devices;
  };

  static Registry& registry() {
    static auto* const registry = new Registry;
    return *registry;
  }

  template <class T>
  ResourceCache& CacheOf() {
    static char type;  // Its address stands for T.
    const std::lock_guard lock(registry().mutex);
    return caches_.try_emplace(&type, T::kCache).first->second;
  }

  CUcontext context_;
  DeviceInfo info_;
  std::map<const void*, ResourceCache> caches_;
};

}  // namespace internal
}  // namespace tenferro
