// Hands the handlers to Python, in the form that jax.ffi.register_ffi_target takes.
#include <nanobind/nanobind.h>

#include "call.h"

namespace nb = nanobind;

namespace {

nb::dict Stages(tenferro::Target target) {
  nb::dict stages;
  stages["initialize"] = nb::capsule(reinterpret_cast<void*>(target.initialize));
  stages["execute"] = nb::capsule(reinterpret_cast<void*>(target.execute));
  return stages;
}

}  // namespace

NB_MODULE(_ffi, module) {
  module.def("targets", [] {
    nb::dict targets;
    targets["tenferro_launch"] = Stages(tenferro::LaunchTarget());
    targets["tenferro_gemm"] = Stages(tenferro::GemmTarget());
    return targets;
  });
}
