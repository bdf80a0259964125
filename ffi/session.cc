#include "session.h"

#include "driver.h"

namespace tenferro {

Session::Session(CUstream stream) : stream_(stream) {
  const Driver& driver = Driver::Get();
  CUcontext wanted = nullptr;
  CUcontext current = nullptr;
  Check(driver.cuStreamGetCtx(stream, &wanted), "find the context of XLA's stream");
  Check(driver.cuCtxGetId(wanted, &context_id_), "identify the context of XLA's stream");
  Check(driver.cuCtxGetCurrent(&current), "read the current context");
  if (current != wanted) {
    Check(driver.cuCtxPushCurrent(wanted), "enter the context of XLA's stream");
    pushed_context_ = true;
  }
}

Session::~Session() {
  CUcontext popped = nullptr;
  if (pushed_context_) Driver::Get().cuCtxPopCurrent(&popped);
}

}  // namespace tenferro
