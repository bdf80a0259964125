// tenferro_launch: runs the kernel whose image the call carries.
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "loaded_kernel.h"
#include "targets.h"

namespace tenferro {
namespace {

// Where a kernel parameter comes from.
enum class Source : int64_t { kOperand = 0, kResult = 1, kConstant = 2, kZeroedResult = 3 };

struct Parameter {
  Source source;
  size_t position;
  size_t alignment;
};

LaunchShape::Dimensions ReadDimensions(const Call& call, std::string_view name) {
  const Integers values = call.FixedIntegers(name, 3);
  return {static_cast<unsigned>(values[0]), static_cast<unsigned>(values[1]),
          static_cast<unsigned>(values[2])};
}

class Launch : public Handler {
 public:
  Launch(Session& session, const Call& call) {
    const bool extended = PayloadVersion(call, 2) >= 2;
    shape_.grid = ReadDimensions(call, "grid");
    shape_.block = ReadDimensions(call, "block");
    shape_.shared_bytes = call.Attribute<int64_t>("shared_bytes");
    if (extended) {
      shape_.cluster = ReadDimensions(call, "cluster");
      shape_.cooperative = call.Attribute<bool>("cooperative");
    }
    ReadParameters(call, extended);
    kernel_ = &session.Cached<LoadedKernel>(call.Attribute<std::string_view>("key"),
                                            session.device(), call);
    kernel_->CheckShape(session.device(), shape_);
  }

  void Execute(Session& session, const Call& call) const {
    // The addresses lie side by side in the order of `sources`, null for a constant, and `sources`
    // may outnumber the kernel's parameters. Its last parameter can thus be a struct with an array
    // of pointers that spans all the remaining entries, so that one cubin serves any count.
    const size_t count = parameters_.size();
    static thread_local std::vector<void*> storage;
    storage.assign(2 * count, nullptr);
    void** const values = storage.data();
    void** const addresses = values + count;
    for (size_t i = 0; i < count; ++i) {
      if (parameters_[i].source == Source::kConstant) {
        values[i] = const_cast<char*>(constants_.data() + parameters_[i].position);
      } else {
        addresses[i] = PrepareBuffer(i, call, session.stream());
        values[i] = &addresses[i];
      }
    }
    kernel_->Launch(shape_, values, session.stream());
  }

 private:
  void ReadParameters(const Call& call, bool extended) {
    constants_ = call.Attribute<std::string_view>("constants");
    const auto sources = call.Attribute<Integers>("sources");
    const auto positions = call.FixedIntegers("positions", sources.size());
    for (size_t i = 0; i < sources.size(); ++i) {
      const auto source = static_cast<Source>(sources[i]);
      const auto position = static_cast<size_t>(positions[i]);
      const int64_t alignment = extended ? call.FixedIntegers("alignments", sources.size())[i] : 1;
      if (source < Source::kOperand || source > Source::kZeroedResult || alignment < 1 ||
          (source == Source::kConstant && position >= constants_.size())) {
        throw std::invalid_argument("kernel parameter " + std::to_string(i + 1) + " has no source");
      }
      parameters_.push_back({source, position, static_cast<size_t>(alignment)});
    }
  }

  void* PrepareBuffer(size_t index, const Call& call, CUstream stream) const {
    const auto [source, position, alignment] = parameters_[index];
    const ffi::AnyBuffer buffer =
        source == Source::kOperand ? call.Operand(position) : call.Result(position);
    const auto address = reinterpret_cast<CUdeviceptr>(buffer.untyped_data());
    if (address % alignment != 0) {
      throw std::invalid_argument(
          "parameter " + std::to_string(index + 1) + " points to a type that needs " +
          std::to_string(alignment) +
          "-byte alignment, but XLA passed a slice that lacks it. Pass a whole array, or declare "
          "a pointer to the array's element type.");
    }
    if (source == Source::kZeroedResult && buffer.size_bytes() > 0) {
      Check(TENFERRO_CU(cuMemsetD8Async)(address, 0, buffer.size_bytes(), stream), "zero a buffer");
    }
    return buffer.untyped_data();
  }

  LaunchShape shape_;
  std::vector<Parameter> parameters_;
  std::string constants_;
  const LoadedKernel* kernel_;
};

}  // namespace

Target LaunchTarget() { return MakeTarget<Launch>(); }

}  // namespace tenferro
