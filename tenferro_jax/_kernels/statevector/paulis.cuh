// Pauli terms on states. A term is the real operator (R x)[i] = (-1)^|i & signs| x[i ^ flips]; its
// phase is left to the caller. Every term of a pass maps each tile of that pass to itself.
#pragma once

#include "statevector/parts.cuh"
#include "statevector/state_sums.cuh"

namespace tenferro {

// The entries are in the caller's order, except that `scheduled` lists them in the passes' order.
struct TermEntry {
  u64 flips, signs, scheduled;
};

// A term in shared memory, as it acts within a tile.
template <class P>
struct alignas(16) StagedTerm {
  using T = typename P::Amplitude;
  using Real = typename P::Real;
  using Tile = StateTile<P>;
  static constexpr u32 kLoopBits = P::kTileBits - P::kThreadBits;

  u64 signs;
  u32 flipped;    // As an offset in bytes within the tile.
  u8 loop_signs;  // Which bits of the number of a thread's element change the sign.
  bool is_odd;    // Its number of Ys is, so R is antisymmetric.

  TF_INLINE void stage(const TermEntry& entry, const Pass& pass) {
    u32 element = 0, bit = 0;
    for (u64 pivots = pass.pivots; pivots; pivots &= pivots - 1, ++bit) {
      if (entry.flips & pivots & -pivots) element |= 1u << bit;
    }
    signs = entry.signs;
    is_odd = parity(entry.flips & signs);
    flipped = Tile::slot(element) * sizeof(T);
    loop_signs = 0;
    for (bit = 0; bit < kLoopBits; ++bit) {
      loop_signs |= parity(signs & pass.basis[P::kThreadBits + bit]) << bit;
    }
  }

  // The amplitude that the term moves to the thread's element `i`.
  TF_INLINE T partner(const T* tile, u32 i) const {
    const u32 offset =
        (Tile::own_slot(0) * sizeof(T) ^ flipped) ^ Tile::slot(i * P::kThreads) * sizeof(T);
    return *reinterpret_cast<const T*>(reinterpret_cast<const char*>(tile) + offset);
  }

  // Sums the thread's values with their signs, folding one bit of their numbers at a time.
  template <u32 Bits = kLoopBits>
  TF_INLINE Real signed_sum(const Real* values) const {
    if constexpr (Bits == 0) {
      return values[0];
    } else {
      const Real upper = signed_sum<Bits - 1>(values + (1 << (Bits - 1)));
      return signed_sum<Bits - 1>(values) + loop_sign(Bits - 1) * upper;
    }
  }

  TF_INLINE Real first_sign(const Tile& tile) const {
    return parity(signs & tile.index(0)) ? -1 : 1;
  }
  TF_INLINE Real loop_sign(u32 bit) const { return loop_signs >> bit & 1 ? -1 : 1; }

  // The sign of each of the thread's elements.
  TF_INLINE void signs_in(const Tile& tile, Real (&result)[Tile::kPerThread]) const {
    const Real first = first_sign(tile);
#pragma unroll
    for (u32 i = 0; i < Tile::kPerThread; ++i) {
      result[i] = first;
#pragma unroll
      for (u32 bit = 0; bit < kLoopBits; ++bit) {
        if (i >> bit & 1) result[i] *= loop_sign(bit);
      }
    }
  }
};

// A thread's products of bra and ket. Consecutive terms that flip the same bits share them.
// With P::kHermitian a sum is real, or imaginary for an odd term, so only that part is computed.
template <class P>
class Products {
 public:
  using T = typename P::Amplitude;
  using Real = typename P::Real;
  using Tile = StateTile<P>;
  static constexpr u32 kParts = P::kHermitian ? 1 : 2;

  TF_INLINE void update(const StagedTerm<P>& term, const T* bra, const T* ket) {
    const u32 key = 2 * term.flipped + (P::kHermitian && term.is_odd);
    if (key == key_) return;
    key_ = key;
    if (!P::kHermitian || !term.is_odd) multiply<&T::re>(parts_[0], term, bra, ket);
    if (!P::kHermitian || term.is_odd) multiply<&T::im>(parts_[kParts - 1], term, bra, ket);
  }

  // Writes the parts of the thread's share of the term's sum.
  TF_INLINE void sum(Real* to, const StagedTerm<P>& term, const Tile& tile) const {
#pragma unroll
    for (u32 i = 0; i < kParts; ++i) to[i] = term.first_sign(tile) * term.signed_sum(parts_[i]);
  }

 private:
  template <Real T::* Part>
  static TF_INLINE void multiply(Real* to, const StagedTerm<P>& term, const T* bra, const T* ket) {
#pragma unroll
    for (u32 i = 0; i < Tile::kPerThread; ++i) {
      T product{};
      multiply_add(product, conjugate_if<P::kConjugate>(bra[i]), term.partner(ket, i));
      to[i] = product.*Part;
    }
  }

  Real parts_[kParts][Tile::kPerThread];
  u32 key_ = ~0u;
};

// Sums bra^T R ket for each term. If `bras` is null they are the kets. With P::kConjugate, the bras
// are conjugated.
template <class P, class T = typename P::Amplitude>
TF_INLINE void pauli_overlaps(const u64* passes, const TermEntry* entries, const T* kets,
                              const T* bras, typename P::Real* overlaps, double* partials,
                              u32* counters, Division division, u32 term_count) {
  using Tile = StateTile<P>;
  constexpr u32 kParts = Products<P>::kParts;
  constexpr u32 kTogether = 8;  // So many terms share the shuffles that sum them over a warp.
  static_assert(P::kMostInPass % kTogether == 0);
  struct Shared {
    T ket[Tile::kSize];
    StagedTerm<P> terms[P::kMostInPass];
    StateSums<P, kParts * P::kMostInPass> sums;
    u32 ticket;
  };
  static_assert(sizeof(Shared) <= P::kSharedBytes);
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());

  for (Part<false> part(passes, counters, division); part.advance(shared.ticket);) {
    const Pass& pass = part.pass();
    const u32 count = pass.count;
    const u64 states_first = u64{part.state} * term_count;
    shared.sums.clear();
    for (u32 t = threadIdx.x; t < count; t += P::kThreads) {
      shared.terms[t].stage(entries[entries[pass.first + t].scheduled], pass);
    }
    for (u64 number = part.first_tile(); number < part.end_tile(); number += part.count()) {
      const Tile tile(pass, number);
      T bra[Tile::kPerThread];
      tile.start_loading(shared.ket, kets);
      tile.finish_loading();
#pragma unroll
      for (u32 i = 0; i < Tile::kPerThread; ++i) {
        const bool is_ket = P::kHermitian || !bras || !tile.holds(i);
        bra[i] = is_ket ? shared.ket[tile.own_slot(i)] : bras[tile.index(i)];
      }
      Products<P> products;
      for (u32 first = 0; first < count; first += kTogether) {
        typename P::Real own[kParts * kTogether] = {};
#pragma unroll
        for (u32 t = 0; t < kTogether; ++t) {
          if (first + t >= count) break;
          const StagedTerm<P> term = shared.terms[first + t];
          products.update(term, bra, shared.ket);
          products.sum(own + kParts * t, term, tile);
        }
        shared.sums.add(kParts * first, own);
      }
      __syncthreads();
    }
    const auto store = [&](u32 i, double total) {
      const u32 t = i / kParts, is_imaginary = P::kHermitian ? shared.terms[t].is_odd : i % 2;
      auto* const overlap = overlaps + 2 * (states_first + entries[pass.first + t].scheduled);
      overlap[is_imaginary] = total;
      if (P::kHermitian) overlap[!is_imaginary] = 0;
    };
    const u64 earlier = kParts * (states_first + pass.first) * part.count();
    shared.sums.finish(part, kParts * count, partials + earlier, store);
  }
}

// Writes the sum of coefficient * R state over the terms. With P::kConjugate, the states are
// conjugated.
template <class P, class T = typename P::Amplitude>
TF_INLINE void pauli_sum(const u64* passes, const TermEntry* entries, const T* coefficients,
                         const T* states, T* results, u32* counters, Division division,
                         u32 term_count) {
  using Tile = StateTile<P>;
  struct Shared {
    T state[Tile::kSize];
    T coefficients[P::kMostInPass];
    StagedTerm<P> terms[P::kMostInPass];
    u32 ticket;
  };
  static_assert(sizeof(Shared) <= P::kSharedBytes);
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());

  for (Part<true> part(passes, counters, division); part.advance(shared.ticket);) {
    const Pass& pass = part.pass();
    const u32 count = pass.count;
    for (u32 t = threadIdx.x; t < count; t += P::kThreads) {
      const u64 term = entries[pass.first + t].scheduled;
      shared.terms[t].stage(entries[term], pass);
      shared.coefficients[t] = coefficients[u64{part.state} * term_count + term];
    }
    for (u64 number = part.first_tile(); number < part.end_tile(); number += part.count()) {
      const Tile tile(pass, number);
      T sums[Tile::kPerThread], factors[Tile::kPerThread] = {};
      tile.start_loading(shared.state, states);
#pragma unroll
      for (u32 i = 0; i < Tile::kPerThread; ++i) {
        sums[i] = part.pass_number && tile.holds(i) ? results[tile.index(i)] : T{};
      }
      tile.finish_loading();
      for (u32 t = 0; t < count; ++t) {
        const StagedTerm<P> term = shared.terms[t];
        const T coefficient = shared.coefficients[t];
        typename P::Real signs[Tile::kPerThread];
        term.signs_in(tile, signs);
#pragma unroll
        for (u32 i = 0; i < Tile::kPerThread; ++i) multiply_add(factors[i], signs[i], coefficient);
        if (t + 1 < count && term.flipped == shared.terms[t + 1].flipped) continue;
#pragma unroll
        for (u32 i = 0; i < Tile::kPerThread; ++i) {
          const T amplitude = term.partner(shared.state, i);
          multiply_add(sums[i], factors[i], conjugate_if<P::kConjugate>(amplitude));
          factors[i] = {};
        }
      }
#pragma unroll
      for (u32 i = 0; i < Tile::kPerThread; ++i) {
        if (tile.holds(i)) results[tile.index(i)] = sums[i];
      }
      __syncthreads();
    }
  }
}

}  // namespace tenferro
