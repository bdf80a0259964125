// All that a nanobind extension needs to run CUDA work under jax.jit. The guide is
// docs/extensions.md. Nothing is linked: each extension has its own copy of this code and of its
// caches, so build with hidden visibility, as nanobind_add_module does.
#pragma once

#include <nanobind/nanobind.h>

#include <initializer_list>
#include <utility>

#include "tenferro/handler.h"

namespace tenferro {

// Gives `module` what tj.cuda.register_extension reads. The names are ffi_call's target names.
inline void Export(nanobind::module_& module,
                   std::initializer_list<std::pair<const char*, Target>> targets) {
  namespace nb = nanobind;

  nb::dict stages_by_name;
  for (const auto& [name, target] : targets) {
    nb::dict stages;
    stages["instantiate"] = nb::capsule(reinterpret_cast<void*>(target.instantiate));
    stages["initialize"] = nb::capsule(reinterpret_cast<void*>(target.initialize));
    stages["execute"] = nb::capsule(reinterpret_cast<void*>(target.execute));
    stages_by_name[name] = stages;
  }
  module.attr("tenferro_targets") = stages_by_name;

  static ffi::TypeInfo call_site_info = ffi::MakeTypeInfo<internal::CallSite>();
  nb::dict call_site;
  call_site["type_id"] = nb::capsule(&internal::CallSite::id);
  call_site["type_info"] = nb::capsule(&call_site_info);
  module.attr("tenferro_call_site") = call_site;

  module.def("tenferro_caches", [] {
    nb::list caches;
    for (const auto& [ordinal, cache] : internal::Device::Caches()) {
      const CacheStats stats = cache->Stats();
      caches.append(nb::make_tuple(stats.limits.name, ordinal, stats.entries, stats.bytes,
                                   stats.hits, stats.misses, stats.evictions, stats.retained,
                                   stats.limits.max_entries, stats.limits.max_bytes));
    }
    return caches;
  });

  module.def("tenferro_clear_caches", [] {
    const nb::gil_scoped_release released;  // Freeing can wait for the device.
    for (const auto& [ordinal, cache] : internal::Device::Caches()) cache->Clear();
  });
}

}  // namespace tenferro
