// The gates that are no pairs: dense ones with controls, rotations, diagonals and phases.
//
// A thread walks through groups of 2**Width amplitudes, and carries each group's index in the whole
// state. So controls, signs and diagonals may read bits that are not in the tile. For one gate a
// thread always gets the same groups, and so needs no barrier between two walks.
#pragma once

#include "statevector/staged_gates.cuh"

namespace tenferro {

template <class T>
TF_INLINE T& at_offset(T* tile, u32 offset) {
  return *reinterpret_cast<T*>(reinterpret_cast<char*>(tile) + offset);
}

template <class A, class T>
TF_INLINE T times(A a, T b) {
  T product{};
  multiply_add(product, a, b);
  return product;
}

// Calls `visit(place, fetch(place))` for the thread's groups whose controls are met. It fetches for
// several groups first, so that their loads overlap.
template <class P, u32 Width, class Fetch, class Visit>
TF_INLINE void for_each_group(const Walk& walk, Fetch fetch, Visit visit) {
  constexpr u32 kBits = P::kTileBits - Width;
  constexpr u32 kThreadBits = kBits < P::kThreadBits ? kBits : P::kThreadBits;
  constexpr u32 kCount = 1u << (kBits - kThreadBits);
  constexpr u32 kWanted = Width < 3 ? 8 >> Width : 1;
  constexpr u32 kTogether = kWanted < kCount ? kWanted : kCount;
  const u32 thread = unhoisted_thread_index();
  if (thread >> kThreadBits) return;

  const Place* const steps = walk.steps + Width;
  const u64 controls = walk.controls, required = walk.required;
  Place place = walk.origin;
#pragma unroll
  for (u32 bit = 0; bit < kThreadBits; ++bit) {
    if (thread >> bit & 1) place ^= steps[bit];
  }
#pragma unroll 1
  for (u32 first = 0; first < kCount; first += kTogether) {
    Place places[kTogether];
    decltype(fetch(place)) fetched[kTogether] = {};
    bool acts[kTogether];
#pragma unroll
    for (u32 i = 0; i < kTogether; ++i) {
      // A Gray code: the next group differs by the step of its number's lowest one.
      const u32 number = i ? i : first;
      if (number) place ^= steps[kThreadBits + __popc(number ^ (number - 1)) - 1];
      places[i] = place;
      acts[i] = (place.index & controls) == required;
      if (acts[i]) fetched[i] = fetch(place);
    }
#pragma unroll
    for (u32 i = 0; i < kTogether; ++i) {
      if (acts[i]) visit(places[i], fetched[i]);
    }
  }
}

// The members of a dense gate's groups. A rotation's tag is the sign of the second one.
template <class P, u32 Width>
class Members {
 public:
  using T = typename P::Amplitude;
  static constexpr u32 kCount = 1u << Width;
  struct Values {
    T of[kCount];
  };

  TF_INLINE explicit Members(const Walk& walk) {
#pragma unroll
    for (u32 bit = 0; bit < Width; ++bit) steps_[bit] = walk.steps[bit].offset();
  }

  TF_INLINE T read(T* tile, const Place& group, u32 member) const {
    return with_sign(at(tile, group, member), group, member);
  }

  TF_INLINE Values read(T* tile, const Place& group) const {
    Values values;
#pragma unroll
    for (u32 member = 0; member < kCount; ++member) values.of[member] = read(tile, group, member);
    return values;
  }

  TF_INLINE void write(T* tile, const Place& group, u32 member, T value) const {
    at(tile, group, member) = with_sign(value, group, member);
  }

 private:
  static TF_INLINE T with_sign(T x, const Place& group, u32 member) {
    return Width == 1 && member && group.tag() & 1 ? T{-x.re, -x.im} : x;
  }

  TF_INLINE T& at(T* tile, const Place& group, u32 member) const {
    u32 offset = group.offset();
#pragma unroll
    for (u32 bit = 0; bit < Width; ++bit) {
      if (member >> bit & 1) offset ^= steps_[bit];
    }
    return at_offset(tile, offset);
  }

  u32 steps_[Width];
};

// Applies the values `matrix` of gate `g`. Only a matrix on one wire is held in registers.
template <class P, u32 Width, bool Transposed, class Staged, class T>
TF_INLINE void apply_dense(const Staged& staged, u32 g, u32 matrix, T* tile) {
  using Group = Members<P, Width>;
  constexpr u32 kSide = Group::kCount;
  const Group members(staged.walks[g]);
  T held[4];
#pragma unroll
  for (u32 i = 0; i < 4; ++i) held[i] = staged.value(g, matrix, i);

  const auto fetch = [&](const Place& group) { return members.read(tile, group); };
  const auto visit = [&](const Place& group, const typename Group::Values& values) {
#pragma unroll 2
    for (u32 row = 0; row < kSide; ++row) {
      T sum{};
#pragma unroll
      for (u32 column = 0; column < kSide; ++column) {
        const u32 i = Transposed ? kSide * column + row : kSide * row + column;
        multiply_add(sum, Width == 1 ? held[i % 4] : staged.value(g, matrix, i), values.of[column]);
      }
      members.write(tile, group, row, sum);
    }
  };
  for_each_group<P, Width>(staged.walks[g], fetch, visit);
}

template <class P, class T>
TF_INLINE void apply_diagonal(const Walk& walk, const T* values, T* tile) {
  const T* const table = values + walk.table;
  const auto fetch = [&](const Place& place) { return table[place.tag()]; };
  for_each_group<P, 0>(walk, fetch, [&](const Place& place, T factor) {
    T& amplitude = at_offset(tile, place.offset());
    amplitude = times(factor, amplitude);
  });
}

// exp(-i angle cost), and its inverse.
template <class Real>
struct PhaseFactors {
  Complex<Real> forward, inverse;

  TF_INLINE PhaseFactors(Complex<Real> angle, Real cost) {
    ::sincos(angle.re * cost, &inverse.im, &inverse.re);
    forward = conjugate_if<true>(inverse);
    if (angle.im == 0) return;
    forward = times(Real(::exp(angle.im * cost)), forward);
    inverse = times(Real(::exp(-angle.im * cost)), inverse);
  }
};

template <class P, class T, class Real>
TF_INLINE void apply_phase(const Walk& walk, T angle, const Real* costs, T* tile) {
  const Real* const table = costs + walk.table;
  const auto fetch = [&](const Place& place) { return table[place.tag()]; };
  for_each_group<P, 0>(walk, fetch, [&](const Place& place, Real cost) {
    T& amplitude = at_offset(tile, place.offset());
    amplitude = times(PhaseFactors<Real>(angle, cost).forward, amplitude);
  });
}

}  // namespace tenferro
