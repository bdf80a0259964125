// Hands our handlers to Python, as any other extension does.
#include <cstdint>

#include "queue.h"
#include "targets.h"
#include "tenferro/extension.h"

NB_MODULE(_ffi, module) {
  tenferro::Export(module, {{"tenferro_launch", tenferro::LaunchTarget()},
                            {"tenferro_gemm", tenferro::GemmTarget()},
                            {"tenferro_stream", tenferro::StreamTarget()},
                            {"tenferro_export", tenferro::ExportTarget()}});

  nanobind::set_leak_warnings(false);  // The queue lives as long as the process.
  tenferro::BindQueue(module);

  module.def("offer", [](uintptr_t stream, CUdeviceptr address) {
    tenferro::Offer(reinterpret_cast<CUstream>(stream), address);
  });

  module.def("last_stream", [](int ordinal) {
    return reinterpret_cast<uintptr_t>(tenferro::LastStream(ordinal));
  });

  // A DLPack tensor starts with its address.
  module.def("dlpack_address",
             [](nanobind::capsule tensor) { return *static_cast<uintptr_t*>(tensor.data()); });
}
