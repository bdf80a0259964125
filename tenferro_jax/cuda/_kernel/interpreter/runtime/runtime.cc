// Runs a grid on the host, its threads as fibers: one block at a time, or a resident grid at once.
//
// It is as unhelpful as CUDA allows. Shared memory starts as garbage, an asynchronous copy lands
// only when it is waited for, and each thread runs as far ahead as the barriers let it.
#undef _FORTIFY_SOURCE  // The fortified longjmp refuses to change stacks.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <deque>
#include <memory>
#include <vector>

#include "core/hardware.cuh"

extern "C" {
Index threadIdx, blockIdx, gridDim;
char* shim_shared_memory;
}

namespace {

constexpr unsigned kMostThreads = 1024, kWarp = 32, kStackBytes = 1 << 17, kGuardBytes = 1 << 18;
constexpr unsigned kMultiprocessors = 4;  // The fewest that a resident grid may find.
constexpr char kPoison = -1;              // NaN in every float type.

struct Range {
  const char *begin, *end;
  bool holds(const void* data, unsigned bytes) const {
    return begin <= data && static_cast<const char*>(data) + bytes <= end;
  }
};

struct Copy {
  void* shared;
  const void* global;  // Null for a zero fill.
  unsigned bytes;
};

struct Barrier {
  unsigned arrived = 0, generation = 0;
};

struct Thread {
  jmp_buf resume;
  bool finished;
  std::deque<std::vector<Copy>> copy_groups;
  unsigned exchanges;
};

struct Warp {
  Barrier barrier;
  // Two sets of each, so that one barrier an instruction is enough.
  double a[2][16][4], b[2][4][8], shuffled[2][kWarp];
};

struct Block {
  Index index;
  Thread threads[kMostThreads];
  Warp warps[kMostThreads / kWarp];
  Barrier barrier;
  bool any_vote;
  std::vector<char> shared;
  std::unique_ptr<char[]> stacks[kMostThreads];
};

Block blocks[kMultiprocessors], *block;
jmp_buf scheduler;
unsigned block_size, shared_size, progress;
void (*entry)(void**);
void** parameters;
std::vector<Range> buffers;
const char* failure;

Thread& self() { return block->threads[threadIdx.x]; }

void yield() {
  if (_setjmp(self().resume) == 0) _longjmp(scheduler, 1);
}

void wait_at(Barrier& barrier, unsigned expected) {
  const unsigned generation = barrier.generation;
  ++progress;
  if (++barrier.arrived == expected) barrier = {0, generation + 1};
  while (barrier.generation == generation) yield();
}

void thread_main() {
  for (;;) {
    yield();
    entry(parameters);
    self().finished = true;
    ++progress;
  }
}

// Gives a thread a stack of its own. Later switches use longjmp, which makes no system call.
void start(unsigned thread) {
  auto& stack = block->stacks[thread];
  if (!stack) stack.reset(new char[kStackBytes]);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stack.get(), 0, kStackBytes};
  makecontext(&context, thread_main, 0);
  threadIdx.x = thread;
  if (_setjmp(scheduler) == 0) setcontext(&context);
}

void resume(unsigned thread) {
  threadIdx.x = thread;
  if (!self().finished && _setjmp(scheduler) == 0) _longjmp(self().resume, 1);
}

// The blocks from `first` on, side by side. Every other one takes its threads backwards.
void run_blocks(Index first, unsigned count) {
  for (block = blocks; block < blocks + count; ++block, ++first.x) {
    block->index = first, block->barrier = {};
    std::fill_n(block->shared.begin(), shared_size, kPoison);
    for (unsigned i = 0; i < block_size; ++i) {
      Thread& thread = block->threads[i];
      thread.finished = false, thread.exchanges = 0;
      thread.copy_groups.assign(1, {});
      block->warps[i / kWarp].barrier = {};
    }
  }
  const auto is_finished = [](const Block& each) {
    return std::all_of(each.threads, each.threads + block_size,
                       [](const Thread& thread) { return thread.finished; });
  };
  while (!failure && !std::all_of(blocks, blocks + count, is_finished)) {
    const unsigned before = progress;
    for (block = blocks; block < blocks + count; ++block) {
      blockIdx = block->index, shim_shared_memory = block->shared.data();
      const bool backwards = (blockIdx.x + blockIdx.y) % 2;
      // It runs until it waits for another block, and so gets as far ahead as it can.
      for (unsigned seen = progress - 1; !failure && seen != progress;) {
        seen = progress;
        for (unsigned i = 0; i < block_size; ++i) resume(backwards ? block_size - 1 - i : i);
      }
    }
    if (progress == before) failure = "some threads never reach a barrier";
  }
}

}  // namespace

extern "C" {

void __syncthreads() { wait_at(block->barrier, block_size); }

bool __syncthreads_or(bool vote) {
  bool& any = block->any_vote;
  any = false;
  __syncthreads();
  any |= vote;
  __syncthreads();
  const bool result = any;
  __syncthreads();
  return result;
}

void shim_copy_async(void* shared, const void* global, unsigned bytes, bool valid) {
  const auto holds_source = [&](Range buffer) { return buffer.holds(global, bytes); };
  if (!Range{shim_shared_memory, shim_shared_memory + shared_size}.holds(shared, bytes)) {
    failure = "a copy goes outside shared memory";
  } else if (valid && std::none_of(buffers.begin(), buffers.end(), holds_source)) {
    failure = "a copy reads outside every buffer";
  } else if ((uintptr_t(shared) | (valid ? uintptr_t(global) : 0)) % bytes != 0) {
    failure = "a copy is not aligned to its size";
  } else {
    std::memset(shared, kPoison, bytes);
    self().copy_groups.back().push_back({shared, valid ? global : nullptr, bytes});
  }
}

void shim_yield() { yield(); }

void shim_note_progress() { ++progress; }

void shim_fail(const char* why) { failure = why; }

void shim_commit_copies() { self().copy_groups.emplace_back(); }

void shim_wait_for_copies(unsigned pending) {
  for (auto& groups = self().copy_groups; groups.size() > pending + 1; groups.pop_front()) {
    for (const auto& [shared, global, bytes] : groups.front()) {
      global ? std::memcpy(shared, global, bytes) : std::memset(shared, 0, bytes);
    }
  }
}

void shim_mma(double* c[4], double a0, double a1, double b) {
  Warp& warp = block->warps[threadIdx.x / kWarp];
  const unsigned g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4, set = self().exchanges++ % 2;
  warp.a[set][g][t] = a0;
  warp.a[set][g + 8][t] = a1;
  warp.b[set][t][g] = b;
  wait_at(warp.barrier, kWarp);
  for (unsigned i = 0; i < 4; ++i) {
    for (unsigned k = 0; k < 4; ++k) {
      *c[i] += warp.a[set][g + i / 2 * 8][k] * warp.b[set][k][2 * t + i % 2];
    }
  }
}

double shim_shuffle(double x, unsigned lane) {
  Warp& warp = block->warps[threadIdx.x / kWarp];
  const unsigned set = self().exchanges++ % 2;
  warp.shuffled[set][threadIdx.x % kWarp] = x;
  wait_at(warp.barrier, kWarp);
  return warp.shuffled[set][lane];
}

// Returns what went wrong, or null.
const char* shim_launch(void (*kernel)(void**), void** kernel_parameters, const Range* ranges,
                        unsigned range_count, unsigned grid_x, unsigned grid_y, unsigned threads,
                        unsigned shared_bytes, bool is_resident) {
  const unsigned at_once = is_resident ? min(grid_x, kMultiprocessors) : 1;
  entry = kernel;
  parameters = kernel_parameters;
  buffers.assign(ranges, ranges + range_count);
  gridDim = {is_resident ? at_once : grid_x, grid_y, 1};
  block_size = threads, shared_size = shared_bytes;
  failure = nullptr;
  for (block = blocks; block < blocks + at_once; ++block) {
    block->shared.assign(shared_bytes + kGuardBytes, kPoison);
    for (unsigned i = 0; i < threads; ++i) start(i);
  }
  for (unsigned y = 0; y < gridDim.y; ++y) {
    for (unsigned x = 0; x < gridDim.x && !failure; x += at_once) run_blocks({x, y, 0}, at_once);
  }
  const bool guards_intact = std::all_of(blocks, blocks + at_once, [](const Block& each) {
    return std::count(each.shared.begin() + shared_size, each.shared.end(), kPoison) == kGuardBytes;
  });
  return failure ? failure : guards_intact ? nullptr : "a store goes outside shared memory";
}

}  // extern "C"
