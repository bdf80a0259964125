// The handlers by which work outside XLA's programs meets XLA's stream.
//
// tenferro_stream enqueues nothing, and notes which stream XLA runs programs on. Transfers use it
// to learn that stream, to get unwritten arrays, and to have JAX order an array after a copy.
//
// tenferro_export fills its results, one after another, from the memory that has been offered.
#include <map>
#include <mutex>
#include <utility>

#include "targets.h"

namespace tenferro {
namespace {

struct Streams {
  std::mutex mutex;
  std::map<int, CUstream> by_ordinal;
  std::map<CUstream, CUdeviceptr> offered;
};

Streams& streams() {
  static auto* const streams = new Streams;
  return *streams;
}

struct NoteStream : Handler {
  static constexpr bool kCapturable = false;

  NoteStream(Session&, const Call&) {}

  void Execute(Session& session, const Call&) const {
    const std::lock_guard lock(streams().mutex);
    streams().by_ordinal[session.device().ordinal] = session.stream();
  }
};

struct ExportOffered : Handler {
  static constexpr bool kCapturable = false;

  ExportOffered(Session&, const Call&) {}

  void Execute(Session& session, const Call& call) const {
    std::unique_lock lock(streams().mutex);
    CUdeviceptr source = std::exchange(streams().offered[session.stream()], 0);
    lock.unlock();
    Require(source != 0,
            "the tensor was made on another stream than XLA's present one. Block tensors cannot "
            "be used after JAX's backends have been cleared.");
    for (size_t i = 0; i < call.result_count(); ++i) {
      const ffi::AnyBuffer result = call.Result(i);
      if (result.size_bytes() == 0) continue;
      const auto address = reinterpret_cast<CUdeviceptr>(result.untyped_data());
      Check(TENFERRO_CU(cuMemcpyDtoDAsync)(address, source, result.size_bytes(), session.stream()),
            "copy a tensor to JAX");
      source += result.size_bytes();
    }
  }
};

}  // namespace

Target StreamTarget() { return MakeTarget<NoteStream>(); }
Target ExportTarget() { return MakeTarget<ExportOffered>(); }

void Offer(CUstream stream, CUdeviceptr address) {
  const std::lock_guard lock(streams().mutex);
  streams().offered[stream] = address;
}

CUstream LastStream(int ordinal) {
  const std::lock_guard lock(streams().mutex);
  return streams().by_ordinal[ordinal];
}

}  // namespace tenferro
