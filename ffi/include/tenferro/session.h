// One handler call's hold on the device: XLA's stream, with that stream's context current.
#pragma once

#include <cuda.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tenferro/cublas.h"
#include "tenferro/device.h"
#include "tenferro/driver.h"

namespace tenferro {

struct Bytes {
  void* data = nullptr;
  size_t size = 0;
};

namespace internal {

// What a call site holds on one device. XLA keeps a call site for as long as its program, and the
// program for as long as any of its work is queued or captured.
struct Holdings {
  Device& device;
  std::vector<std::shared_ptr<void>> resources = {};
  std::shared_ptr<CublasHandle> cublas = nullptr;
};

enum class Stage { kSetUp, kExecute };

class SessionScope;

}  // namespace internal

// Handlers are lent a session, and cannot make, copy or move one. Using it after the call has
// returned, or from another thread, throws std::logic_error.
class Session {
 public:
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;

  // While XLA captures a CUDA graph, this is the capturing stream.
  CUstream stream() const { return state().stream; }

  const DeviceInfo& device() const { return state().holdings.device.info(); }

  // This device's T for `key`, constructed from `arguments` if there is none. It stays valid for
  // as long as the handler. T declares `static constexpr CacheLimits kCache` and `size_t bytes()`.
  // Threads and streams share it, so its constructor must finish what it writes to the device.
  template <class T, class... Arguments>
  T& Cached(std::string_view key, Arguments&&... arguments) {
    internal::Holdings& holdings =
        state(internal::Stage::kSetUp, "call Cached in the handler's constructor").holdings;
    const auto resource = holdings.device.Cached<T>(key, std::forward<Arguments>(arguments)...);
    holdings.resources.push_back(resource);
    return *resource;
  }

  // The next `count` elements of the workspace, aligned to 256 bytes.
  template <class T>
  T* Workspace(size_t count) {
    Bytes& left = AlignedWorkspace();
    if (count > left.size / sizeof(T)) {
      throw std::invalid_argument("the workspace has " + std::to_string(left.size) +
                                  " bytes left, too few for " + std::to_string(count) + " x " +
                                  std::to_string(sizeof(T)) + ". Enlarge the call's last result.");
    }
    return static_cast<T*>(Take(left, count * sizeof(T)).data);
  }

  Bytes RemainingWorkspace() {
    Bytes& left = AlignedWorkspace();
    return Take(left, left.size);
  }

  // A handle bound to `stream()`, in host pointer mode and full precision. The first call gives
  // it the remaining workspace, without which cuBLAS would allocate inside a CUDA graph.
  cublasContext* Cublas() {
    State& call = state(internal::Stage::kExecute, "call Cublas in Execute");
    if (!call.holdings.cublas) throw std::logic_error("set the handler's kUsesCublas");
    if (!call.cublas_lock) {
      const Bytes workspace = RemainingWorkspace();
      call.cublas_lock = call.holdings.cublas->Bind(call.stream, workspace.data, workspace.size);
    }
    return call.holdings.cublas->get();
  }

 private:
  friend class internal::SessionScope;

  struct State {
    internal::Stage stage;
    CUstream stream;
    internal::Holdings& holdings;
    const bool has_workspace;
    Bytes workspace;
    std::unique_lock<std::mutex> cublas_lock = {};
  };

  Session() = default;

  // The session outlives every call on its thread, so that a late use is an error, not a crash.
  static Session& OfThisThread() {
    static thread_local Session session;
    return session;
  }

  State& state() const {
    if (this != &OfThisThread() || state_ == nullptr) {
      throw std::logic_error("a session was used outside the call that it belongs to");
    }
    return *state_;
  }

  State& state(internal::Stage stage, const char* otherwise) const {
    if (state().stage != stage) throw std::logic_error(otherwise);
    return *state_;
  }

  Bytes& AlignedWorkspace() {
    State& call = state(internal::Stage::kExecute, "use the workspace in Execute");
    if (!call.has_workspace) throw std::logic_error("set the handler's kUsesWorkspace");
    const size_t padding = -reinterpret_cast<uintptr_t>(call.workspace.data) % 256;
    Take(call.workspace, std::min(padding, call.workspace.size));
    return call.workspace;
  }

  static Bytes Take(Bytes& from, size_t size) {
    const Bytes taken{from.data, size};
    from = {static_cast<char*>(from.data) + size, from.size - size};
    return taken;
  }

  State* state_ = nullptr;
};

namespace internal {

class SessionScope {
 public:
  SessionScope(Stage stage, CUstream stream, Holdings& holdings, const Bytes* workspace = nullptr)
      : entered_(holdings.device.context()),
        state_{stage, stream, holdings, workspace != nullptr, workspace ? *workspace : Bytes{}} {
    if (session().state_ != nullptr) throw std::logic_error("a session cannot be entered twice");
    session().state_ = &state_;
  }
  ~SessionScope() { session().state_ = nullptr; }

  Session& session() const { return Session::OfThisThread(); }

 private:
  ScopedContext entered_;
  Session::State state_;
};

}  // namespace internal
}  // namespace tenferro
