#include "cublas_lt.h"

#include <stdexcept>
#include <string>

namespace tenferro {

const Cublas& Cublas::Get() {
  static const Cublas* const cublas = new Cublas;  // Outlives static destructors.
  return *cublas;
}

void Check(Cublas::Status status, const char* action) {
  if (status == Cublas::Status::kSuccess) return;
  const Cublas& cublas = Cublas::Get();
  throw std::runtime_error(std::string("could not ") + action + ": " + cublas.status_name(status) +
                           " (" + cublas.status_meaning(status) + ")");
}

}  // namespace tenferro
