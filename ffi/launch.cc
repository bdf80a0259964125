// tenferro_launch: runs the kernel whose cubin the call carries.
#include <cstdint>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "call.h"
#include "driver.h"
#include "session.h"

namespace tenferro {
namespace {

// Where a kernel parameter comes from.
enum class Source : int64_t { kOperand = 0, kResult = 1, kConstant = 2, kZeroedResult = 3 };

CUfunction Load(const Call& call) {
  const Driver& driver = Driver::Get();
  // The copy aligns the image, which an attribute's bytes need not be.
  const std::string image(call.Attribute<std::string_view>("image"));
  const std::string name(call.Attribute<std::string_view>("kernel"));
  const auto shared_bytes = static_cast<int>(call.Attribute<int64_t>("shared_bytes"));

  CUmodule module = nullptr;
  const CUresult status = driver.cuModuleLoadData(&module, image.c_str());
  if (status == CUDA_ERROR_NO_BINARY_FOR_GPU) {
    throw std::invalid_argument(
        "the kernel was compiled for " + std::string(call.Attribute<std::string_view>("arch")) +
        ", which this GPU cannot run. Lower the program again for this GPU.");
  }
  Check(status, "load the kernel's image");
  try {
    CUfunction function = nullptr;
    Check(driver.cuModuleGetFunction(&function, module, name.c_str()),
          ("find the kernel '" + name + "'").c_str());
    Check(driver.cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                    shared_bytes),
          "reserve the kernel's shared memory");
    return function;
  } catch (...) {
    driver.cuModuleUnload(module);
    throw;
  }
}

class LoadedKernels {
 public:
  CUfunction FindOrLoad(const Call& call) {
    const auto key = call.Attribute<std::string_view>("key");
    const std::lock_guard lock(mutex_);
    auto found = by_key_.find(key);
    if (found == by_key_.end()) found = by_key_.emplace(key, Load(call)).first;
    return found->second;
  }

 private:
  std::mutex mutex_;
  std::map<std::string, CUfunction, std::less<>> by_key_;
};

void Initialize(const Session& session, const Call& call) {
  session.PerContext<LoadedKernels>().FindOrLoad(call);
}

void Execute(const Session& session, const Call& call) {
  const CUfunction function = session.PerContext<LoadedKernels>().FindOrLoad(call);
  const auto sources = call.Attribute<Integers>("sources");
  const auto positions = call.FixedIntegers("positions", sources.size());
  const auto constants = call.Attribute<std::string_view>("constants");

  std::vector<void*> addresses(sources.size());
  std::vector<void*> parameters(sources.size());
  for (size_t i = 0; i < sources.size(); ++i) {
    const auto source = static_cast<Source>(sources[i]);
    const auto position = static_cast<size_t>(positions[i]);
    parameters[i] = &addresses[i];
    if (source == Source::kOperand) {
      addresses[i] = call.Operand(position).untyped_data();
    } else if (source == Source::kResult) {
      addresses[i] = call.Result(position).untyped_data();
    } else if (source == Source::kZeroedResult) {
      const ffi::AnyBuffer result = call.Result(position);
      addresses[i] = result.untyped_data();
      Check(Driver::Get().cuMemsetD8Async(reinterpret_cast<CUdeviceptr>(addresses[i]), 0,
                                          result.size_bytes(), session.stream()),
            "zero a buffer");
    } else if (source == Source::kConstant && position < constants.size()) {
      parameters[i] = const_cast<char*>(constants.data() + position);
    } else {
      throw std::invalid_argument("kernel parameter " + std::to_string(i) + " has no source");
    }
  }

  const auto grid = call.FixedIntegers("grid", 3);
  const auto block = call.FixedIntegers("block", 3);
  Check(Driver::Get().cuLaunchKernel(function, grid[0], grid[1], grid[2], block[0], block[1],
                                     block[2], call.Attribute<int64_t>("shared_bytes"),
                                     session.stream(), parameters.data(), nullptr),
        "launch the kernel");
}

}  // namespace

Target LaunchTarget() { return MakeTarget<Initialize, Execute>(); }

}  // namespace tenferro
