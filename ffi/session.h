// One handler call's hold on the device: XLA's stream, with that stream's context current.
#pragma once

#include <cuda.h>

#include <map>
#include <mutex>

namespace tenferro {

class Session {
 public:
  explicit Session(CUstream stream);
  ~Session();
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;

  CUstream stream() const { return stream_; }

  // This context's one T, made on first use. It lives as long as the process, because queued
  // work and captured graphs may use it at any time. T does its own locking.
  template <class T>
  T& PerContext() const {
    struct Registry {
      std::mutex mutex;
      std::map<unsigned long long, T> by_context;
    };
    static Registry* const registry = new Registry;
    const std::lock_guard lock(registry->mutex);
    return registry->by_context[context_id_];
  }

 private:
  CUstream stream_;
  unsigned long long context_id_ = 0;  // Unlike a context's address, never reused.
  bool pushed_context_ = false;
};

}  // namespace tenferro
