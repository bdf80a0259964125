// tenferro_stream: enqueues nothing, and notes which stream XLA runs programs on. Transfers use
// it to learn that stream, to get unwritten arrays, and to have JAX order an array after a copy.
#include <map>
#include <mutex>

#include "targets.h"

namespace tenferro {
namespace {

struct Streams {
  std::mutex mutex;
  std::map<int, CUstream> by_ordinal;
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

}  // namespace

Target StreamTarget() { return MakeTarget<NoteStream>(); }

CUstream LastStream(int ordinal) {
  const std::lock_guard lock(streams().mutex);
  return streams().by_ordinal[ordinal];
}

}  // namespace tenferro
