// A tile of a state vector: the amplitudes whose indices differ by an XOR of some basis vectors.
//
// For dense gates the basis vectors are single bits, and for Pauli terms they are the flipped bits.
// The lowest bits are always among them, so that memory is accessed in whole cache lines.
#pragma once

#include "core/scalar.cuh"

namespace tenferro {

// One reading of the whole state. It applies the gates or terms from `first` to `first + count`.
struct Pass {
  u64 basis[13];  // In reduced echelon form, ascending.
  u64 pivots;     // The highest bit of each basis vector.
  u32 first, count;
};

TF_INLINE bool parity(u64 bits) { return __popc(bits ^ bits >> 32) & 1; }

// A state of fewer than P::kTileBits qubits fills the start of its tile, and the rest is zero.
template <class P>
class StateTile {
 public:
  using T = typename P::Amplitude;
  static constexpr u32 kSize = 1u << P::kTileBits, kPerThread = kSize / P::kThreads;

  // The index of a tile's first element. Tiles are numbered through all the states of a batch.
  static TF_INLINE u64 origin(const Pass& pass, u64 number) {
    for (u64 pivots = pass.pivots; pivots; pivots &= pivots - 1) {
      const u64 below = (pivots & -pivots) - 1;
      number = (number & below) | (number & ~below) << 1;
    }
    return number;
  }

  TF_INLINE StateTile(const Pass& pass, u64 number) : first_(origin(pass, number)) {
    const u32 thread = unhoisted_thread_index();
#pragma unroll
    for (u32 bit = 0; bit < P::kThreadBits; ++bit) {
      if (thread >> bit & 1) first_ ^= pass.basis[bit];
    }
#pragma unroll
    for (u32 bit = 0; bit < kLoopBits; ++bit) steps_[bit] = pass.basis[P::kThreadBits + bit];
  }

  // Where an element lies in shared memory. The swizzle spreads any bits over the banks if their
  // positions differ modulo kBankBits. It is linear: slot(a ^ b) is slot(a) ^ slot(b).
  static TF_INLINE u32 slot(u32 element) {
    u32 folded = 0;
#pragma unroll
    for (u32 shift = P::kBankBits; shift < P::kTileBits; shift += P::kBankBits) {
      folded ^= element >> shift;
    }
    return element ^ (folded & ((1u << P::kBankBits) - 1));
  }

  // The next three describe the thread's own element number `i`.
  static TF_INLINE u32 own_slot(u32 i, u32 thread = threadIdx.x) {
    return slot(thread) ^ slot(i * P::kThreads);
  }

  static TF_INLINE bool holds(u32 i) {
    return P::kUsedBits == P::kTileBits || (i * P::kThreads + threadIdx.x) >> P::kUsedBits == 0;
  }

  TF_INLINE u64 index(u32 i) const {
    u64 index = first_;
#pragma unroll
    for (u32 bit = 0; bit < kLoopBits; ++bit) {
      if (i >> bit & 1) index ^= steps_[bit];
    }
    return index;
  }

  TF_INLINE void start_loading(T* shared, const T* state) const {
    const u32 thread = unhoisted_thread_index();
#pragma unroll
    for (u32 i = 0; i < kPerThread; ++i) {
      copy_async(shared + own_slot(i, thread), state + index(i), holds(i));
    }
  }

  static TF_INLINE void finish_loading() {
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();
  }

  TF_INLINE void store(T* state, const T* shared) const {
    const u32 thread = unhoisted_thread_index();
#pragma unroll
    for (u32 i = 0; i < kPerThread; ++i) {
      if (holds(i)) state[index(i)] = shared[own_slot(i, thread)];
    }
  }

 private:
  static constexpr u32 kLoopBits = P::kTileBits - P::kThreadBits;

  u64 first_, steps_[kLoopBits];
};

}  // namespace tenferro
