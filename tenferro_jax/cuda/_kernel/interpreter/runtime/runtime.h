// What a kernel that is built for the host can ask of runtime.cc.
#pragma once

using size_t = decltype(sizeof 0);

struct uint3 {
  unsigned x, y, z;
};

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  constexpr dim3(uint3 v) : x(v.x), y(v.y), z(v.z) {}
  constexpr operator uint3() const { return {x, y, z}; }
};

namespace shim {

constexpr unsigned kWarp = 32, kStackBytes = 1 << 18;
constexpr char kPoison = -1;  // NaN in every float type.

// These two are mirrored in launcher.py.
struct Buffer {
  char* begin;
  size_t bytes, itemsize;
  char* written;  // A flag for each byte; null if the buffer starts with values.
  const char* name;

  bool holds(const void* data, size_t count) const {
    const size_t offset = size_t(data) - size_t(begin);
    return offset <= bytes && count <= bytes - offset;
  }
};

struct Launch {
  void (*entry)(void**);
  void** parameters;  // As cuLaunchKernel takes them.
  uint3 grid, block;
  unsigned shared_bytes;
  bool is_cooperative;  // All its blocks then run side by side.
  unsigned cluster;     // Otherwise so many do, in turn along x; 0 stands for 1.
  const Buffer* buffers;
  size_t buffer_count;

  size_t blocks() const { return size_t{grid.x} * grid.y * grid.z; }
  size_t side_by_side() const { return is_cooperative ? blocks() : cluster ? cluster : 1; }
};

// Puts a block's shared memory in place. Blocks that run side by side have different slots.
using EnterBlock = void (*)(unsigned slot, bool is_new);

// One instruction for a warp. It reads and writes the operands of the lanes that are `present`.
using Instruction = void (*)(void* const* operands, unsigned present);

}  // namespace shim

extern "C" {

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;
extern char* shim_stack;  // The lowest address of the running thread's.

// Returns what went wrong, or null.
const char* shim_launch(const shim::Launch& launch, shim::EnterBlock enter_block);

// Ends the launch. The message continues "thread ... of block ... ".
[[noreturn]] void shim_fail(const char* format, ...);

// For a thread that polls. If all do, and none notes progress, the launch fails.
void shim_yield();
void shim_note_progress();
// For a thread that may have more to do.
void shim_preempt();

unsigned shim_barrier(bool vote, int line);  // Returns how many voted.
void shim_grid_barrier(int line);
void shim_wide_barrier(int line);  // For all the blocks that run side by side.

unsigned shim_lane();
void shim_in_warp(unsigned mask, shim::Instruction instruction, void* operands);
unsigned long long shim_shuffle(unsigned mask, unsigned long long value, unsigned source);
unsigned shim_ballot(unsigned mask, bool vote);
unsigned shim_active_mask(int line);

// Between doubles and 16-bit floats with so many bits of fraction. Ties round to even.
unsigned short shim_narrow(double x, int fraction_bits);
float shim_widen(unsigned short bits, int fraction_bits);

// If `to` has changed, this updates `expected` instead. No other thread runs meanwhile.
bool shim_compare_and_swap(volatile void* to, void* expected, const void* value, size_t bytes);

}  // extern "C"
