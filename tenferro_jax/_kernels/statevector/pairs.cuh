// Gates on two wires with no controls, which most circuits are fused into.
//
// For one gate, the tile falls into groups of four amplitudes, and a thread takes whole groups.
#pragma once

#include "statevector/state_tile.cuh"

namespace tenferro {

// A thread's groups for one gate. It keeps the steps in registers while the tile is written.
template <class P>
class Groups {
 public:
  using T = typename P::Amplitude;
  static constexpr u32 kCount = StateTile<P>::kPerThread / 4;

  TF_INLINE explicit Groups(const u32* steps) {
#pragma unroll
    for (u32 bit = 0; bit < P::kThreadBits; ++bit) {
      if (threadIdx.x >> bit & 1) first_ ^= steps[2 + bit];
    }
#pragma unroll
    for (u32 bit = 0; bit < kOwnBits; ++bit) {
      steps_[bit] = steps[bit < 2 ? bit : P::kThreadBits + bit];
    }
  }

  TF_INLINE T& at(T* tile, u32 group, u32 member) const {
    u32 offset = first_;
#pragma unroll
    for (u32 bit = 0; bit < kOwnBits; ++bit) {
      if ((4 * group + member) >> bit & 1) offset ^= steps_[bit];
    }
    return *reinterpret_cast<T*>(reinterpret_cast<char*>(tile) + offset);
  }

  TF_INLINE void read(T* tile, u32 group, T (&values)[4]) const {
#pragma unroll
    for (u32 member = 0; member < 4; ++member) values[member] = at(tile, group, member);
  }

 private:
  static constexpr u32 kOwnBits = P::kTileBits - P::kThreadBits;

  u32 first_ = 0, steps_[kOwnBits];
};

// A gate's matrix in registers.
template <class P, bool Diagonal>
class GateMatrix {
 public:
  using T = typename P::Amplitude;

  TF_INLINE explicit GateMatrix(const T* staged) {
#pragma unroll
    for (u32 i = 0; i < 16; ++i) entries_[i] = uses(i / 4, i % 4) ? staged[i] : T{};
  }

  static TF_INLINE bool uses(u32 row, u32 column) { return !Diagonal || row == column; }

  // Replaces a group's `values` with the product, and writes that to the group in the tile.
  TF_INLINE void apply(T (&values)[4], T* tile, const Groups<P>& groups, u32 group) const {
    T sums[4] = {};
#pragma unroll
    for (u32 row = 0; row < 4; ++row) {
#pragma unroll
      for (u32 column = 0; column < 4; ++column) {
        if (uses(row, column)) multiply_add(sums[row], entries_[4 * row + column], values[column]);
      }
      groups.at(tile, group, row) = sums[row];
    }
#pragma unroll
    for (u32 row = 0; row < 4; ++row) values[row] = sums[row];
  }

 private:
  T entries_[16];
};

// The thread's new amplitudes go to the tile, and also stay in `values`.
template <bool Diagonal, class P, class T>
TF_INLINE void apply_gate(const T* staged, T* tile, const Groups<P>& groups, T (*values)[4]) {
  const GateMatrix<P, Diagonal> matrix(staged);
#pragma unroll
  for (u32 group = 0; group < Groups<P>::kCount; ++group) {
    groups.read(tile, group, values[group]);
    matrix.apply(values[group], tile, groups, group);
  }
}

}  // namespace tenferro
