// Runs a grid on the host, its threads as fibers: one block or cluster at a time, or all of it.
//
// It is as unhelpful as CUDA allows: each thread runs as far ahead as the barriers let it.
#undef _FORTIFY_SOURCE  // The fortified longjmp refuses to change stacks.
#include "runtime.h"

#include <fenv.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

extern "C" {
uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;
char* shim_stack;
}

namespace {

using namespace shim;

constexpr unsigned kMostThreads = 1024, kMostBlocks = 8192, kKeptBlocks = 4;
constexpr size_t kMarginBytes = 1 << 20;  // Below a block's stacks, for a frame that overshoots.

enum State { kRunning, kFinished, kAtBarrier, kAtWideBarrier, kInWarp };

struct Thread {
  jmp_buf resume;
  uint3 index;
  State state;
  int line;  // Of the barrier or the __activemask() at which it is.
  unsigned mask;
  Instruction instruction;
};

struct Warp {
  unsigned alive, waiting, asking;  // Masks. The last is of the lanes in __activemask().
  void* operands[kWarp];
};

// It lies above its stacks, in one mapping.
struct Block {
  unsigned stacks, fibers;  // How many threads it has room for, and how many have been started.
  uint3 index;
  bool is_new;
  unsigned unfinished, arrived, votes, counted;
  int line;
  Warp warps[kMostThreads / kWarp];
  Thread threads[kMostThreads];

  char* stack(unsigned rank) { return reinterpret_cast<char*>(this) - (rank + 1ul) * kStackBytes; }
};

Block *blocks[kMostBlocks], *block;
unsigned rank, turns_left, block_size, resident, at_wide_barrier, progress;
bool was_preempted;
jmp_buf scheduler, ending;
const Launch* launch;
char failure[1024];

Thread& self() { return block->threads[rank]; }

// Goes on with the block's next thread that can run, and after the last with the scheduler.
// Every other block takes its threads backwards.
[[noreturn]] void pass_turn() {
  const bool backwards = (blockIdx.x + blockIdx.y) % 2;
  while (turns_left) {
    rank = backwards ? --turns_left : block_size - turns_left--;
    if (self().state != kRunning) continue;
    threadIdx = self().index, shim_stack = block->stack(rank);
    _longjmp(self().resume, 1);
  }
  _longjmp(scheduler, 1);
}

void yield() {
  if (_setjmp(self().resume) == 0) pass_turn();
}

void wait(State state) {
  self().state = state;
  yield();
}

void release_all(Block& each) {
  for (unsigned i = 0; i < block_size; ++i) each.threads[i].state = kRunning;
}

// Runs the instruction that `lane` waits in, if all the lanes of its mask are there or have exited.
void try_instruction(unsigned lane) {
  Warp& warp = block->warps[rank / kWarp];
  Thread* const lanes = block->threads + rank / kWarp * kWarp;
  const Thread& first = lanes[lane];
  const unsigned present = first.mask & warp.alive;
  if (present & ~warp.waiting) return;
  for (unsigned rest = present; rest; rest &= rest - 1) {
    const Thread& other = lanes[__builtin_ctz(rest)];
    if ((other.mask & warp.alive) != present || other.instruction != first.instruction) return;
  }
  first.instruction(warp.operands, present);
  warp.waiting &= ~present;
  for (unsigned rest = present; rest; rest &= rest - 1) lanes[__builtin_ctz(rest)].state = kRunning;
}

void thread_main() {
  for (;;) {
    wait(kFinished);
    launch->entry(launch->parameters);
    ++progress, --block->unfinished;
    Warp& warp = block->warps[rank / kWarp];
    warp.alive &= ~(1u << rank % kWarp);
    for (unsigned lane = 0; lane < kWarp && warp.waiting; ++lane) {
      if (warp.waiting >> lane & 1) try_instruction(lane);
    }
  }
}

// Gives a thread a stack of its own. Later switches use longjmp, which makes no system call.
void start_fiber() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = block->stack(rank);
  context.uc_stack.ss_size = kStackBytes - rank % 16 * 192;  // Or all tops share a few cache sets.
  makecontext(&context, thread_main, 0);
  if (_setjmp(scheduler) == 0) setcontext(&context);
}

size_t bytes_below(unsigned stacks) { return kMarginBytes + size_t{stacks} * kStackBytes; }

void unmap(Block*& each) {
  const size_t below = bytes_below(each->stacks);
  munmap(reinterpret_cast<char*>(each) - below, below + sizeof(Block));
  each = nullptr;
}

void prepare(Block*& each) {
  if (each && each->stacks < block_size) unmap(each);
  if (!each) {
    const size_t below = bytes_below(block_size), bytes = below + sizeof(Block);
    void* const memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) shim_fail("gets no memory for its stack. Use a smaller grid");
#ifdef MADV_NOHUGEPAGE
    madvise(memory, bytes, MADV_NOHUGEPAGE);  // A thread touches only a page or two.
#endif
    mprotect(memory, kMarginBytes, PROT_NONE);
    each = reinterpret_cast<Block*>(static_cast<char*>(memory) + below);
    each->stacks = block_size;
  }
  block = each;
  for (rank = 0; rank < block_size; ++rank) {
    if (rank == block->fibers) start_fiber(), ++block->fibers;
    self().index = {rank % blockDim.x, rank / blockDim.x % blockDim.y,
                    rank / blockDim.x / blockDim.y};
  }
}

void reset(Block& each, size_t number) {
  const size_t row = number / gridDim.x;
  each.index = {unsigned(number % gridDim.x), unsigned(row % gridDim.y), unsigned(row / gridDim.y)};
  each.is_new = true, each.unfinished = block_size, each.arrived = each.votes = 0;
  for (unsigned first = 0; first < block_size; first += kWarp) {
    Warp& warp = each.warps[first / kWarp];
    warp.alive = block_size - first < kWarp ? (1u << (block_size - first)) - 1 : ~0u;
    warp.waiting = warp.asking = 0;
  }
  release_all(each);
}

void give_each_a_turn() {
  turns_left = block_size;
  if (_setjmp(scheduler) == 0) pass_turn();
}

// It runs until it waits for another block, and so gets as far ahead as it can.
void run_block() {
  for (unsigned seen = progress - 1; block->unfinished && seen != progress;) {
    seen = progress;
    give_each_a_turn();
    if (was_preempted) return;
  }
}

// Fails in the name of a waiting thread, from the narrowest kind of barrier that has one.
[[noreturn]] void fail_for_deadlock() {
  const auto find = [](State state) {
    for (unsigned slot = 0; slot < resident; ++slot) {
      for (block = blocks[slot], rank = 0; rank < block_size; ++rank) {
        if (self().state == state) return threadIdx = self().index, blockIdx = block->index, true;
      }
    }
    return false;
  };
  if (find(kInWarp)) {
    shim_fail("waits in a warp function with the mask 0x%08x, which some of those lanes miss",
              self().mask);
  }
  if (find(kAtBarrier)) {
    shim_fail("waits at the barrier on line %d, which %u of the block's %u threads never reach",
              self().line, block_size - block->arrived, block_size);
  }
  if (find(kAtWideBarrier)) {
    shim_fail("waits at the %s's barrier on line %d, which %u threads never reach",
              launch->is_cooperative ? "grid" : "cluster", self().line,
              resident * block_size - at_wide_barrier);
  }
  find(kRunning);
  shim_fail("waits for something that no thread does");
}

void run_grid(EnterBlock enter_block) {
  if (launch->side_by_side() > kMostBlocks) shim_fail("is in too large a cooperative grid");
  resident = launch->side_by_side();
  for (unsigned slot = 0; slot < resident; ++slot) prepare(blocks[slot]);
  for (size_t first = 0; first < launch->blocks(); first += resident) {
    for (unsigned slot = 0; slot < resident; ++slot) reset(*blocks[slot], first + slot);
    for (unsigned unfinished = resident; unfinished;) {
      const unsigned before = progress;
      for (unsigned slot = 0; slot < resident; ++slot) {
        block = blocks[slot], blockIdx = block->index, was_preempted = false;
        if (!block->unfinished) continue;
        enter_block(slot, block->is_new);
        block->is_new = false;
        run_block();
        progress += was_preempted, unfinished -= !block->unfinished;
      }
      if (progress == before) fail_for_deadlock();
    }
  }
}

struct Shuffled {
  unsigned long long value, received;
  unsigned source;
};

void shuffle(void* const* operands, unsigned present) {
  for (unsigned rest = present; rest; rest &= rest - 1) {
    Shuffled& lane = *static_cast<Shuffled*>(operands[__builtin_ctz(rest)]);
    const bool is_there = present >> lane.source & 1;
    lane.received = is_there ? static_cast<Shuffled*>(operands[lane.source])->value : ~0ull;
  }
}

void ballot(void* const* operands, unsigned present) {
  unsigned votes = 0;
  for (unsigned rest = present; rest; rest &= rest - 1) {
    votes |= *static_cast<unsigned*>(operands[__builtin_ctz(rest)]) << __builtin_ctz(rest);
  }
  for (unsigned rest = present; rest; rest &= rest - 1) {
    *static_cast<unsigned*>(operands[__builtin_ctz(rest)]) = votes;
  }
}

}  // namespace

extern "C" {

const char* shim_launch(const Launch& given, EnterBlock enter_block) {
  launch = &given, gridDim = given.grid, blockDim = given.block, threadIdx = blockIdx = {};
  block_size = blockDim.x * blockDim.y * blockDim.z, at_wide_barrier = turns_left = 0, *failure = 0;
  static fenv_t callers;
  fegetenv(&callers);
  fesetenv(FE_DFL_ENV);  // XLA's threads flush subnormal numbers to zero.
  if (_setjmp(ending) == 0) run_grid(enter_block);
  fesetenv(&callers);
  // A failure leaves fibers halfway through the kernel.
  for (unsigned slot = 0; slot < kMostBlocks && blocks[slot]; ++slot) {
    if (*failure || slot >= kKeptBlocks) unmap(blocks[slot]);
  }
  return *failure ? failure : nullptr;
}

void shim_fail(const char* format, ...) {
  const int used =
      snprintf(failure, sizeof failure, "thread (%u, %u, %u) of block (%u, %u, %u) ", threadIdx.x,
               threadIdx.y, threadIdx.z, blockIdx.x, blockIdx.y, blockIdx.z);
  va_list values;
  va_start(values, format);
  vsnprintf(failure + used, sizeof failure - used, format, values);
  va_end(values);
  _longjmp(ending, 1);
}

void shim_yield() { yield(); }

void shim_note_progress() { ++progress; }

void shim_preempt() {
  was_preempted = true;
  yield();
}

unsigned shim_barrier(bool vote, int line) {
  if (block->arrived && line != block->line) {
    shim_fail("is at the barrier on line %d, while others of its block wait at that on line %d",
              line, block->line);
  }
  ++progress, block->votes += vote, block->line = self().line = line;
  if (++block->arrived < block_size) {
    wait(kAtBarrier);
  } else {
    block->counted = block->votes, block->arrived = block->votes = 0;
    release_all(*block);
  }
  return block->counted;
}

void shim_grid_barrier(int line) {
  if (!launch->is_cooperative) {
    shim_fail("reaches the grid's barrier on line %d, which needs cooperative=True", line);
  }
  shim_wide_barrier(line);
}

void shim_wide_barrier(int line) {
  ++progress, self().line = line;
  if (++at_wide_barrier < resident * block_size) return wait(kAtWideBarrier);
  at_wide_barrier = 0;
  for (unsigned slot = 0; slot < resident; ++slot) release_all(*blocks[slot]);
}

unsigned shim_lane() { return rank % kWarp; }

void shim_in_warp(unsigned mask, Instruction instruction, void* operands) {
  const unsigned lane = rank % kWarp;
  if (!(mask >> lane & 1)) {
    shim_fail("calls a warp function with the mask 0x%08x, which lacks its lane, %u", mask, lane);
  }
  Warp& warp = block->warps[rank / kWarp];
  ++progress, warp.waiting |= 1u << lane, warp.operands[lane] = operands;
  self().mask = mask, self().instruction = instruction, self().state = kInWarp;
  try_instruction(lane);
  if (self().state == kInWarp) yield();
}

unsigned long long shim_shuffle(unsigned mask, unsigned long long value, unsigned source) {
  Shuffled mine{value, 0, source % kWarp};
  shim_in_warp(mask, shuffle, &mine);
  return mine.received;
}

unsigned shim_ballot(unsigned mask, bool vote) {
  unsigned votes = vote;
  shim_in_warp(mask, ballot, &votes);
  return votes;
}

// The lanes that reach the same line before the first of them has its next turn.
unsigned shim_active_mask(int line) {
  Warp& warp = block->warps[rank / kWarp];
  Thread* const lanes = block->threads + rank / kWarp * kWarp;
  ++progress, warp.asking |= 1u << rank % kWarp, self().line = line;
  yield();
  if (warp.asking >> rank % kWarp & 1) {
    unsigned together = 0;
    for (unsigned lane = 0; lane < kWarp; ++lane) {
      together |= unsigned(warp.asking >> lane & 1 && lanes[lane].line == line) << lane;
    }
    for (unsigned rest = together; rest; rest &= rest - 1) {
      lanes[__builtin_ctz(rest)].mask = together;
    }
    warp.asking &= ~together;
  }
  return self().mask;
}

unsigned short shim_narrow(double x, int fraction_bits) {
  if (x != x) return 0x7fff;
  const int bias = (1 << (14 - fraction_bits)) - 1, infinity = (2 * bias + 1) << fraction_bits;
  const unsigned sign = __builtin_signbit(x) ? 0x8000 : 0;
  const double size = __builtin_fabs(x);
  if (size >= __builtin_ldexp(2, bias)) return sign | infinity;
  const int exponent = size < __builtin_ldexp(1, 1 - bias) ? 1 - bias : __builtin_ilogb(size);
  const int significand = __builtin_nearbyint(__builtin_ldexp(size, fraction_bits - exponent));
  return sign | (((exponent + bias - 1) << fraction_bits) + significand);
}

float shim_widen(unsigned short bits, int fraction_bits) {
  const int bias = (1 << (14 - fraction_bits)) - 1, one = 1 << fraction_bits;
  const int exponent = (bits & 0x7fff) >> fraction_bits, fraction = bits & (one - 1);
  const float size = exponent > 2 * bias ? (fraction ? __builtin_nanf("") : __builtin_inff())
                     : exponent == 0
                         ? __builtin_ldexpf(fraction, 1 - bias - fraction_bits)
                         : __builtin_ldexpf(one + fraction, exponent - bias - fraction_bits);
  return bits >> 15 ? -size : size;
}

bool shim_compare_and_swap(volatile void* to, void* expected, const void* value, size_t bytes) {
  void* const place = const_cast<void*>(to);
  const bool is_unchanged = memcmp(place, expected, bytes) == 0;
  is_unchanged ? memcpy(place, value, bytes) : memcpy(expected, place, bytes);
  return is_unchanged;
}

}  // extern "C"
