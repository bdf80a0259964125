// The backward pass of gates.cuh, with no stored states. For each gate, from the last to the first,
// it undoes the gate on the state, sums the gate's gradient, and pulls the cotangent back.
#pragma once

#include "statevector/pairs.cuh"
#include "statevector/state_sums.cuh"
#include "statevector/walks.cuh"

namespace tenferro {

constexpr u32 kGradientReals = 32;  // Of one entry.

template <class P>
struct UndoShared {
  using T = typename P::Amplitude;
  using Real = typename P::Real;
  static constexpr u32 kInverse = 0, kValues = 1;  // A pair's values are staged transposed.

  T state[StateTile<P>::kSize], cotangent[StateTile<P>::kSize];
  StagedGates<P, 2> staged;
  StateSums<P, kGradientReals * P::kMostInPass> gradients;
  u32 ticket;

  template <u32 Count>
  TF_INLINE void add_gradient(u32 g, const T (&gradient)[Count]) {
    Real reals[2 * Count];
#pragma unroll
    for (u32 i = 0; i < Count; ++i) {
      reals[2 * i] = gradient[i].re, reals[2 * i + 1] = gradient[i].im;
    }
    gradients.add(kGradientReals * g, reals);
  }

  template <bool Diagonal>
  TF_INLINE void undo_pair(u32 g) {
    const auto& gate = staged.gates[g];
    const Groups<P> groups(gate.steps);
    T inputs[Groups<P>::kCount][4];
    apply_gate<Diagonal>(gate.matrices[kInverse], state, groups, inputs);

    const GateMatrix<P, Diagonal> transposed(gate.matrices[kValues]);
    T gradient[16] = {};
#pragma unroll
    for (u32 group = 0; group < Groups<P>::kCount; ++group) {
      T outputs[4];
      groups.read(cotangent, group, outputs);
#pragma unroll
      for (u32 i = 0; i < 16; ++i) {
        if (!transposed.uses(i / 4, i % 4)) continue;
        multiply_add(gradient[i], outputs[i / 4], inputs[group][i % 4]);
      }
      transposed.apply(outputs, cotangent, groups, group);
    }
    add_gradient(g, gradient);
  }

  // The gradient takes a walk for each entry, which holds some whole rows of the matrix.
  template <u32 Width>
  TF_INLINE void undo_dense(u32 g) {
    using Group = Members<P, Width>;
    constexpr u32 kSide = Group::kCount, kRows = Width == 1 ? 2 : 16 / kSide;
    apply_dense<P, Width, false>(staged, g, kInverse, state);
    const Group members(staged.walks[g]);
#pragma unroll 1
    for (u32 entry = 0; entry < kSide / kRows; ++entry) {
      T gradient[kRows * kSide] = {};
      const auto fetch = [&](const Place& group) { return members.read(state, group); };
      const auto visit = [&](const Place& group, const typename Group::Values& inputs) {
#pragma unroll
        for (u32 row = 0; row < kRows; ++row) {
          const T output = members.read(cotangent, group, kRows * entry + row);
#pragma unroll
          for (u32 column = 0; column < kSide; ++column) {
            multiply_add(gradient[kSide * row + column], output, inputs.of[column]);
          }
        }
      };
      for_each_group<P, Width>(staged.walks[g], fetch, visit);
      add_gradient(g + entry, gradient);
    }
    apply_dense<P, Width, true>(staged, g, kValues, cotangent);
  }

  // For a diagonal of up to `Count` values.
  template <u32 Count>
  TF_INLINE void undo_diagonal(u32 g) {
    T gradient[Count] = {};
    const auto fetch = [&](const Place& place) { return at_offset(state, place.offset()); };
    for_each_group<P, 0>(staged.walks[g], fetch, [&](const Place& place, T after) {
      const u32 own = place.tag();
      const T input = times(staged.gates[g].matrices[kInverse][own], after);
      const T output = at_offset(cotangent, place.offset()), product = times(output, input);
      at_offset(state, place.offset()) = input;
      at_offset(cotangent, place.offset()) = times(staged.gates[g].matrices[kValues][own], output);
#pragma unroll
      for (u32 i = 0; i < Count; ++i) accumulate(gradient[i], i == own ? product : T{});
    });
    add_gradient(g, gradient);
  }

  // The staged inverse is the negated angle, or NaN if the gates are too far from unitary.
  TF_INLINE void undo_phase(u32 g, const Real* costs) {
    const T angle = staged.value(g, kValues, 0), negated = staged.value(g, kInverse, 0);
    const Real* const table = costs + staged.walks[g].table;
    const Real one_or_nan = 1 + (angle.re + negated.re);
    T sum{};
    const auto fetch = [&](const Place& place) { return table[place.tag()]; };
    for_each_group<P, 0>(staged.walks[g], fetch, [&](const Place& place, Real cost) {
      const PhaseFactors<Real> factors(angle, cost);
      const T after = times(one_or_nan, at_offset(state, place.offset()));
      const T output = at_offset(cotangent, place.offset());
      multiply_add(sum, cost, times(output, after));
      at_offset(state, place.offset()) = times(factors.inverse, after);
      at_offset(cotangent, place.offset()) = times(factors.forward, output);
    });
    const T gradient[1] = {{sum.im, -sum.re}};
    add_gradient(g, gradient);
  }

  TF_INLINE void undo_by_walk(u32 g, const Real* costs) {
    const u32 method = staged.gates[g].method, width = staged.walks[g].width;
    if (method == kPhase) return undo_phase(g, costs);
    if (method == kDiagonal) return width <= 1 ? undo_diagonal<2>(g) : undo_diagonal<16>(g);
    if (width == 1) return undo_dense<1>(g);
    if (width == 2) return undo_dense<2>(g);
    if (width == 3) return undo_dense<3>(g);
    undo_dense<4>(g);
  }
};

// The first pass reads `final_cotangents`. The later ones update `cotangents` in place. Each state
// gets a gradient of its own, even by values that all share.
template <class P, class T = typename P::Amplitude>
TF_INLINE void undo_gates(const u64* passes, const GateEntry* entries, const T* values,
                          const typename P::Real* costs, const T* inverses,
                          const T* final_cotangents, T* states, T* cotangents,
                          typename P::Real* gradients, double* partials, u32* counters,
                          Division division, Strides strides) {
  using Shared = UndoShared<P>;
  static_assert(sizeof(Shared) <= P::kSharedBytes);
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());

  for (Part<true> part(passes, counters, division); part.advance(shared.ticket);) {
    const Pass& pass = part.pass();
    const u32 count = pass.count;
    shared.gradients.clear();
    for (u32 i = threadIdx.x; i < 16 * count; i += P::kThreads) {
      const u32 g = i / 16, piece = i % 16;
      const GateEntry& entry = entries[pass.first + g];
      const u32 place = entry.method <= kDiagonalPair ? piece % 4 * 4 + piece / 4 : piece;
      const u64 own = part.state * strides.values + entry.start + piece;
      auto& matrices = shared.staged.gates[g].matrices;
      shared.staged.stage(g, entry, pass, piece);
      matrices[Shared::kInverse][piece] = piece < entry.size ? inverses[own] : T{};
      matrices[Shared::kValues][place] = piece < entry.size ? values[own] : T{};
    }
    for (u64 number = part.first_tile(); number < part.end_tile(); number += part.count()) {
      const StateTile<P> tile(pass, number);
      if (part.loads()) {
        tile.start_loading(shared.state, states);
        tile.start_loading(shared.cotangent, part.pass_number ? cotangents : final_cotangents);
      }
      shared.staged.enter(entries, pass, number);
      tile.finish_loading();
      for (u32 g = 0; g < count; ++g) {
        const u32 method = shared.staged.gates[g].method;
        if (method == kDiagonalPair) {
          shared.template undo_pair<true>(g);
        } else if (P::kOnlyPairs || method == kPair) {
          shared.template undo_pair<false>(g);
        } else if constexpr (!P::kOnlyPairs) {
          if (method == kContinued) continue;
          shared.undo_by_walk(g, costs + part.state * strides.costs);
        }
        __syncthreads();
      }
      if (!part.stores()) continue;
      const StateTile<P> same(pass, number);  // The first one's addresses would hold registers.
      same.store(states, shared.state);
      same.store(cotangents, shared.cotangent);
    }
    const auto store = [&](u32 i, double total) {
      const GateEntry& entry = entries[pass.first + i / kGradientReals];
      const u64 first = 2 * (part.state * strides.gradients + entry.start);
      if (i % kGradientReals < 2u * entry.size) gradients[first + i % kGradientReals] = total;
    };
    const u64 earlier = u64{part.state} * part.count() * kGradientReals * P::kMostInPass;
    shared.gradients.finish(part, kGradientReals * count, partials + earlier, store);
  }
}

}  // namespace tenferro
