// What every handler shares: reading a call's payload and buffers, and turning failures into
// XLA errors. docs/architecture.md describes the payload.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <exception>
#include <stdexcept>
#include <string>
#include <string_view>

#include "session.h"
#include "xla/ffi/api/ffi.h"

namespace tenferro {

namespace ffi = xla::ffi;

inline constexpr int64_t kPayloadVersion = 1;

using Integers = ffi::Span<const int64_t>;

class Call {
 public:
  Call(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes)
      : operands_(operands), results_(results), attributes_(attributes) {
    const auto version = Attribute<int64_t>("version");
    if (version != kPayloadVersion) {
      throw std::invalid_argument(
          "the program holds a call of payload version " + std::to_string(version) +
          ", and this tenferro-jax reads version " + std::to_string(kPayloadVersion) +
          ". Upgrade tenferro-jax, or lower the program again.");
    }
  }

  template <class T>
  T Attribute(std::string_view name) const {
    auto value = attributes_.get<T>(name);
    if (!value.has_value()) {
      throw std::invalid_argument("the call's attribute '" + std::string(name) +
                                  "' is missing or has the wrong type");
    }
    return value.value();
  }

  Integers FixedIntegers(std::string_view name, size_t count) const {
    const auto values = Attribute<Integers>(name);
    if (values.size() != count) {
      throw std::invalid_argument("the call's attribute '" + std::string(name) + "' must hold " +
                                  std::to_string(count) + " integers");
    }
    return values;
  }

  ffi::AnyBuffer Operand(size_t index) const {
    auto buffer = operands_.get<ffi::AnyBuffer>(index);
    if (!buffer.has_value()) throw std::invalid_argument("no operand " + std::to_string(index));
    return Aligned(buffer.value());
  }

  ffi::AnyBuffer Result(size_t index) const {
    auto buffer = results_.get<ffi::AnyBuffer>(index);
    if (!buffer.has_value()) throw std::invalid_argument("no result " + std::to_string(index));
    return Aligned(*buffer.value());
  }

 private:
  // A misaligned access would poison the whole CUDA context; an error does not.
  static ffi::AnyBuffer Aligned(ffi::AnyBuffer buffer) {
    const size_t width = ffi::ByteWidth(buffer.element_type());
    if (width > 1 && reinterpret_cast<uintptr_t>(buffer.untyped_data()) % width != 0) {
      throw std::invalid_argument("a buffer is not aligned to its " + std::to_string(width) +
                                  "-byte elements. Copy the array first.");
    }
    return buffer;
  }

  ffi::RemainingArgs operands_;
  ffi::RemainingRets results_;
  ffi::Dictionary attributes_;
};

using Stage = void(const Session&, const Call&);

// An exception that left a handler would take the process down.
template <Stage stage>
ffi::Error RunGuarded(CUstream stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                      ffi::Dictionary attributes) {
  const auto failure = [&](ffi::ErrorCode code, const char* cause) {
    auto op = attributes.get<std::string_view>("op");
    return ffi::Error(code, std::string(op.has_value() ? op.value() : "tenferro") + ": " + cause);
  };
  try {
    const Call call(operands, results, attributes);
    stage(Session(stream), call);
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return failure(ffi::ErrorCode::kInvalidArgument, error.what());
  } catch (const std::exception& error) {
    return failure(ffi::ErrorCode::kInternal, error.what());
  } catch (...) {
    return failure(ffi::ErrorCode::kInternal, "unknown C++ exception");
  }
}

template <ffi::ExecutionStage when, Stage stage>
XLA_FFI_Error* Handler(XLA_FFI_CallFrame* frame) {
  static auto* const handler = ffi::Ffi::Bind<when>()
                                   .template Ctx<ffi::PlatformStream<CUstream>>()
                                   .RemainingArgs()
                                   .RemainingRets()
                                   .Attrs()
                                   .To(RunGuarded<stage>, {ffi::Traits::kCmdBufferCompatible})
                                   .release();
  return handler->Call(frame);
}

// The first execution may already be a graph capture, so whatever allocates or synchronises
// belongs in `initialize`; `execute` only enqueues.
struct Target {
  XLA_FFI_Handler* initialize;
  XLA_FFI_Handler* execute;
};

template <Stage initialize, Stage execute>
Target MakeTarget() {
  return {Handler<ffi::ExecutionStage::kInitialize, initialize>,
          Handler<ffi::ExecutionStage::kExecute, execute>};
}

Target LaunchTarget();
Target GemmTarget();

}  // namespace tenferro
