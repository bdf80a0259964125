// A custom call's attributes and buffers. What is missing or of the wrong type throws.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

#include "tenferro/errors.h"

namespace tenferro {

using Integers = ffi::Span<const int64_t>;

class Call {
 public:
  Call(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes)
      : operands_(operands), results_(results), attributes_(attributes) {}

  bool Has(std::string_view name) const { return attributes_.contains(name); }

  // Strings and spans point into the call, and must be copied to be kept.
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

  size_t operand_count() const { return operands_.size(); }
  size_t result_count() const { return results_.size(); }

  // A buffer is aligned to its element, and may be aligned no further.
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

}  // namespace tenferro
