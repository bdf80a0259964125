#include "driver.h"

#include <stdexcept>
#include <string>

namespace tenferro {

const Driver& Driver::Get() {
  static const Driver* const driver = new Driver;  // Outlives static destructors.
  return *driver;
}

void Check(CUresult status, const char* action) {
  if (status == CUDA_SUCCESS) return;
  const char* name = nullptr;
  const char* meaning = nullptr;
  Driver::Get().cuGetErrorName(status, &name);
  Driver::Get().cuGetErrorString(status, &meaning);
  throw std::runtime_error(std::string("could not ") + action + ": " +
                           (name ? name : "CUDA error " + std::to_string(status)) + " (" +
                           (meaning ? meaning : "no description") + ")");
}

}  // namespace tenferro
