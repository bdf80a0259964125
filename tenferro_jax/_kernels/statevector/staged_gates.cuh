// A pass's gates: their records in memory, and their form in shared memory.
#pragma once

#include "statevector/parts.cuh"

namespace tenferro {

// A rotation is a kDense or a kDiagonal with `signs`. A dense gate of more than 16 values takes
// several entries, of which all but the first are kContinued.
enum Method : u8 { kPair, kDiagonalPair, kDense, kDiagonal, kPhase, kContinued };

struct GateEntry {
  u64 start;               // Of its values among a state's.
  u64 table;               // Where a diagonal starts among the values, or a phase among the costs.
  u64 controls, required;  // It acts where index & controls is `required`.
  u64 signs;
  u16 flipped;  // The element that a dense gate mixes with element 0 by its last wire.
  u8 method, width;
  u8 size;  // How many of its values are staged.
  // The tile's bits: a matrix's wires from the last, and then those that number the groups.
  u8 bits[18];
  u8 table_width, table_bits[48];  // The bits of an index that pick from the table, lowest first.

  // The place in the table, or a rotation's sign. It is linear: tag(a ^ b) is tag(a) ^ tag(b).
  TF_INLINE u64 tag(u64 index) const {
    u64 tag = parity(index & signs);
    for (u32 bit = 0; bit < table_width; ++bit) tag |= (index >> table_bits[bit] & 1) << bit;
    return tag;
  }
};

// Between the states of a batch. They are zero for what all the states share.
struct Strides {
  u64 values, costs, gradients;
};

// An amplitude of the tile, or the XOR between two.
struct alignas(16) Place {
  static constexpr u32 kOffsetBits = 16;

  u64 index;
  u64 word;  // Its tag, and below that its offset in bytes within the tile.

  TF_INLINE void operator^=(const Place& step) { index ^= step.index, word ^= step.word; }
  TF_INLINE u32 offset() const { return word & ((1u << kOffsetBits) - 1); }
  TF_INLINE u64 tag() const { return word >> kOffsetBits; }
};

// What a gate that is no pair needs to find its amplitudes.
struct Walk {
  Place origin, steps[13];
  u64 controls, required, table;
  u32 width;
};

// With `Matrices` sets of values for each gate.
template <class P, u32 Matrices>
struct StagedGates {
  using T = typename P::Amplitude;
  using Tile = StateTile<P>;
  static_assert(Tile::kSize * sizeof(T) <= 1u << Place::kOffsetBits);

  struct alignas(16) Gate {
    T matrices[Matrices][16];
    u32 steps[15];  // For a pair: in bytes, for each of the entry's bits.
    u32 method;
  } gates[P::kMostInPass];
  Walk walks[P::kOnlyPairs ? 1 : P::kMostInPass];

  // Sixteen threads each stage one `piece`. The caller stages the values.
  TF_INLINE void stage(u32 g, const GateEntry& entry, const Pass& pass, u32 piece) {
    const u32 element = piece ? 1u << entry.bits[piece] : entry.flipped;
    const u32 offset = Tile::slot(element) * sizeof(T);
    if (piece == 15) {
      gates[g].method = entry.method;
    } else {
      gates[g].steps[piece] = offset;
    }
    if constexpr (!P::kOnlyPairs) {
      Walk& walk = walks[g];
      if (piece < P::kTileBits) {
        const u64 index = pass.basis[entry.bits[piece]];
        walk.steps[piece] = {index, entry.tag(index) << Place::kOffsetBits | offset};
      } else if (piece == 15) {
        walk.controls = entry.controls, walk.required = entry.required;
        walk.table = entry.table, walk.width = entry.width;
      }
    }
  }

  // Points the walks at a tile. A barrier must follow.
  TF_INLINE void enter(const GateEntry* entries, const Pass& pass, u64 number) {
    if constexpr (!P::kOnlyPairs) {
      static_assert(P::kMostInPass <= P::kThreads);
      if (threadIdx.x >= pass.count) return;
      const u64 index = Tile::origin(pass, number);
      const u64 tag = entries[pass.first + threadIdx.x].tag(index);
      walks[threadIdx.x].origin = {index, tag << Place::kOffsetBits};
    }
  }

  // Value number `i` of gate `g`, which may lie with a later entry.
  TF_INLINE T value(u32 g, u32 matrix, u32 i) const {
    return gates[g + i / 16].matrices[matrix][i % 16];
  }
};

}  // namespace tenferro
