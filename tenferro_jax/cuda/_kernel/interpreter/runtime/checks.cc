// Watches a user's kernel. It is built with the compiler's sanitizers, and so calls the hooks here
// before each access, at each basic block, and where C++ leaves a result undefined.
#include "checks.h"

#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <vector>

namespace {

using namespace shim;

constexpr size_t kMostSharedBytes = 1 << 18, kPageBytes = 4096;
constexpr size_t kGapBytes = 1 << 20;   // Round shared memory, so that an overrun hits nothing.
constexpr size_t kNearBytes = 1 << 30;  // An access further than this is blamed on no buffer.
constexpr size_t kStackReserve = 1 << 14;
constexpr long long kTurn = 1 << 12, kMostIdle = 1 << 30;  // In basic blocks.
constexpr int kSignals[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP, SIGINT};

struct SharedVariable {
  const volatile void* declared;
  const void* library;
  Buffer buffer;
};

std::vector<SharedVariable> variables;  // Of all the kernels that have been loaded.
std::vector<Buffer> buffers;            // The launch's arguments, and then its shared memory.
size_t first_shared;
std::vector<size_t> own_pages;          // Of the kernel's constants and __device__ variables.
std::vector<std::vector<char>> parked;  // The shared memory of the blocks that are not running.
unsigned running_slot;
const void* library;
long long ticks, last_write;

bool is_launching;  // The hooks also run in a library's constructors.
pthread_t launcher;
volatile sig_atomic_t is_interrupted;
struct sigaction previous[NSIG];

const void* library_of(const volatile void* address) {
  Dl_info info;
  return dladdr(const_cast<const void*>(address), &info) ? info.dli_fbase : nullptr;
}

Buffer new_shared(size_t bytes, size_t itemsize, const char* name) {
  char* const memory = static_cast<char*>(malloc(2 * (kGapBytes + bytes) + kGapBytes));
  if (!memory) shim_fail("gets no memory for %s", name);
  char* const begin = memory + kGapBytes - size_t(memory) % kPageBytes;
  return {begin, bytes, itemsize, begin + bytes + kGapBytes, name};
}

Buffer& dynamic_shared() {
  static Buffer buffer = new_shared(kMostSharedBytes, 1, "dynamic shared memory (shared_bytes)");
  return buffer;
}

void poison(const Buffer& buffer) {
  memset(buffer.begin, kPoison, buffer.bytes);
  memset(buffer.written, 0, buffer.bytes);
}

void enter_block(unsigned slot, bool is_new) {
  if (slot == running_slot && !is_new) return;
  if (slot >= parked.size()) parked.resize(slot + 1);
  if (slot != running_slot) {
    std::vector<char>& saved = parked[running_slot];
    saved.clear();
    for (size_t i = first_shared; i < buffers.size(); ++i) {
      saved.insert(saved.end(), buffers[i].begin, buffers[i].begin + buffers[i].bytes);
      saved.insert(saved.end(), buffers[i].written, buffers[i].written + buffers[i].bytes);
    }
  }
  running_slot = slot, last_write = is_new ? ticks : last_write;
  const std::vector<char>& saved = parked[slot];
  for (size_t i = first_shared, at = 0; i < buffers.size(); at += 2 * buffers[i++].bytes) {
    if (is_new || at >= saved.size()) {  // The latter was declared while this block was parked.
      poison(buffers[i]);
    } else {
      memcpy(buffers[i].begin, saved.data() + at, buffers[i].bytes);
      memcpy(buffers[i].written, saved.data() + at + buffers[i].bytes, buffers[i].bytes);
    }
  }
}

const Buffer* nearest(const char* data) {
  const Buffer* found = nullptr;
  size_t least = kNearBytes;
  for (const Buffer& buffer : buffers) {
    const size_t distance = labs(data - (buffer.begin + buffer.bytes / 2));
    const size_t beyond = distance > buffer.bytes / 2 ? distance - buffer.bytes / 2 : 0;
    if (beyond < least) found = &buffer, least = beyond;
  }
  return found;
}

long element(const Buffer& buffer, const char* data) {
  const long offset = data - buffer.begin, size = buffer.itemsize;
  return (offset < 0 ? offset - size + 1 : offset) / size;
}

const char* unit(const Buffer& buffer) { return buffer.itemsize == 1 ? "byte" : "element"; }

__attribute__((noinline)) void check_elsewhere(const char* data, size_t bytes, bool is_write) {
  if (is_write) last_write = ticks;
  const size_t page = size_t(data) / kPageBytes;
  for (const size_t own : own_pages) {
    if (own == page) return;
  }
  const void* const owner = library_of(data);
  if (owner == library) return own_pages.push_back(page);
  if (!is_write && owner == library_of(&threadIdx)) return;

  const char* const verb = is_write ? "writes" : "reads";
  if (size_t(data) < kGapBytes) shim_fail("%s through a null pointer", verb);
  const Buffer* const buffer = nearest(data);
  if (!buffer) shim_fail("%s out of bounds, at %p, far from every argument", verb, data);
  const char* const end = buffer->begin + buffer->bytes;
  shim_fail("%s out of bounds: %s %ld of %s, which has %zu", verb, unit(*buffer),
            element(*buffer, data >= buffer->begin && data < end ? end : data), buffer->name,
            buffer->bytes / buffer->itemsize);
}

// A copy of a struct may take padding along, so one written byte is enough. The values count too,
// since the C library writes without telling us.
void check_written(const Buffer& buffer, const char* data, size_t bytes) {
  for (size_t i = 0; i < bytes; ++i) {
    if (data[i] != kPoison || buffer.written[data - buffer.begin + i]) return;
  }
  shim_fail("reads %s %ld of %s before it is written", unit(buffer), element(buffer, data),
            buffer.name);
}

inline void check(const char* data, size_t bytes, bool is_write) {
  if (size_t(data) - size_t(shim_stack) < kStackBytes || !is_launching) return;
  for (const Buffer& buffer : buffers) {
    if (!buffer.holds(data, bytes)) continue;
    if (is_write) last_write = ticks;
    if (!buffer.written) return;
    if (!is_write) return check_written(buffer, data, bytes);
    memset(buffer.written + (data - buffer.begin), 1, bytes);
    return;
  }
  check_elsewhere(data, bytes, is_write);
}

void on_signal(int number, siginfo_t* info, void* context) {
  const struct sigaction& theirs = previous[number];
  if (number != SIGINT && pthread_equal(pthread_self(), launcher)) {
    shim_fail("crashes (%s)", strsignal(number));
  }
  if (theirs.sa_handler == SIG_IGN) return;
  if (number == SIGINT) is_interrupted = true;
  if (theirs.sa_handler == SIG_DFL) {
    sigaction(number, &theirs, nullptr);
    raise(number);
  } else if (theirs.sa_flags & SA_SIGINFO) {
    theirs.sa_sigaction(number, info, context);
  } else {
    theirs.sa_handler(number);
  }
}

// While it lives, a crash that the hooks did not foresee ends only the launch.
class SignalGuard {
 public:
  SignalGuard() {
    static char memory[1 << 17];
    stack_t stack = {};
    stack.ss_sp = memory, stack.ss_size = sizeof memory;
    sigaltstack(&stack, &their_stack_);
    struct sigaction ours = {};
    ours.sa_sigaction = on_signal, ours.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
    is_interrupted = false, is_launching = true, launcher = pthread_self();
    for (const int number : kSignals) sigaction(number, &ours, previous + number);
  }

  ~SignalGuard() {
    for (const int number : kSignals) sigaction(number, previous + number, nullptr);
    is_launching = false;
    sigaltstack(&their_stack_, nullptr);
  }

 private:
  stack_t their_stack_;
};

// How the data of each of the undefined-behaviour sanitizer's hooks starts.
struct Place {
  const char* file;
  unsigned line, column;
};

[[noreturn]] void fail_at(const Place& place, const char* what) {
  shim_fail("%s, on line %u of %s", what, place.line, place.file);
}

}  // namespace

extern "C" {

const char* shim_launch_checked(const Launch& launch) {
  library = library_of(reinterpret_cast<void*>(launch.entry));
  buffers.assign(launch.buffers, launch.buffers + launch.buffer_count);
  first_shared = buffers.size();
  buffers.push_back(dynamic_shared());
  buffers.back().bytes = launch.shared_bytes;
  for (const SharedVariable& variable : variables) {
    if (variable.library == library) buffers.push_back(variable.buffer);
  }
  own_pages.clear(), running_slot = 0, ticks = last_write = 0;
  const SignalGuard guard;
  const char* const failure = shim_launch(launch, enter_block);
  parked.clear();
  fflush(stdout);  // For the kernel's printf.
  return failure;
}

void shim_check(const volatile void* data, size_t bytes, bool is_write) {
  if (bytes) check(static_cast<const char*>(const_cast<const void*>(data)), bytes, is_write);
}

void* shim_dynamic_shared() { return dynamic_shared().begin; }

void* shim_static_shared(const volatile void* declared, size_t bytes, size_t itemsize,
                         const char* name) {
  for (const SharedVariable& variable : variables) {
    if (variable.declared == declared) return variable.buffer.begin;
  }
  const Buffer buffer = new_shared(bytes, itemsize, name);
  variables.push_back({declared, library_of(declared), buffer});
  poison(buffer);
  if (is_launching) buffers.push_back(buffer);
  return buffer.begin;
}

long long shim_clock() { return ticks; }

// Threads take turns, so that one may poll for what another writes.
void __sanitizer_cov_trace_pc() {
  if (!is_launching) return;
  if (size_t(__builtin_frame_address(0)) < size_t(shim_stack) + kStackReserve) {
    shim_fail("needs more than the interpreter's %u KiB of stack", kStackBytes >> 10);
  }
  if (++ticks % kTurn) return;
  if (is_interrupted) shim_fail("was interrupted");
  if (ticks - last_write > kMostIdle) {
    shim_fail(
        "seems to loop for ever: no thread has written anything in 2^30 steps. A block can wait "
        "for a later one only with cooperative=True");
  }
  shim_preempt();
}

#define SHIM_ACCESS(bytes)                                                           \
  void __asan_load##bytes##_noabort(const char* data) { check(data, bytes, false); } \
  void __asan_store##bytes##_noabort(const char* data) { check(data, bytes, true); }
SHIM_ACCESS(1)
SHIM_ACCESS(2)
SHIM_ACCESS(4)
SHIM_ACCESS(8)
SHIM_ACCESS(16)
void __asan_loadN_noabort(const char* data, size_t bytes) { shim_check(data, bytes, false); }
void __asan_storeN_noabort(const char* data, size_t bytes) { shim_check(data, bytes, true); }
void __asan_handle_no_return() {}
void __asan_before_dynamic_init(const char*) {}
void __asan_after_dynamic_init() {}

void __ubsan_handle_type_mismatch_v1(const Place& place, const char* data) {
  const Buffer* const buffer = nearest(data);
  if (!buffer) fail_at(place, "makes a misaligned access");
  shim_fail("makes a misaligned access at %s %ld of %s, on line %u of %s", unit(*buffer),
            element(*buffer, data), buffer->name, place.line, place.file);
}

void __ubsan_handle_out_of_bounds(const Place& place) {
  fail_at(place, "indexes an array out of bounds");
}
void __ubsan_handle_divrem_overflow(const Place& place) {
  fail_at(place, "divides an integer by zero");
}
void __ubsan_handle_shift_out_of_bounds(const Place& place) {
  fail_at(place, "shifts by a negative count, or by the type's width or more");
}
void __ubsan_handle_float_cast_overflow(const Place& place) {
  fail_at(place, "casts a float to an integer type that cannot hold it");
}
void __ubsan_handle_missing_return(const Place& place) {
  fail_at(place, "leaves a function without returning its value");
}

}  // extern "C"
