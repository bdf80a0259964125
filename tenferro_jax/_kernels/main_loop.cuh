// The product of one tile: slices of both operands stream through shared memory, several in flight,
// while each warp multiplies its part of the tile in registers.
//
// A shape S gives kRows, kColumns and kDepth, the extents of a slice; kWarpRows and kWarpColumns,
// the warps along each side; kStages; the layouts Lhs and Rhs of a slice; and kOutPitch.
//
// The loop does not know where slices come from. A source provides:
//   has_slice()            whether any is left
//   load_lhs, load_rhs     start copying the current slice, padded with zeros, to the given place
//   advance()              moves to the next one
// With no slice left, loading must touch no global memory, and advancing must be harmless.
#pragma once

#include "engines.cuh"

namespace tenferro {

// One operand's slice in shared memory. It keeps the order that it has in global memory.
template <u32 Side, u32 Depth, bool DepthIsInner, u32 Pitch>
struct SliceLayout {
  static constexpr bool kDepthIsInner = DepthIsInner;
  static constexpr u32 kInner = DepthIsInner ? Depth : Side, kOuter = DepthIsInner ? Side : Depth;
  static constexpr u32 kPitch = Pitch, kSize = kOuter * Pitch;

  static TF_INLINE u32 at(u32 side, u32 depth) {
    return DepthIsInner ? side * Pitch + depth : depth * Pitch + side;
  }
};

// A warp's part of the tile. Its lanes form 8 rows of 4, under either engine.
template <class P, class S>
class WarpProduct {
  using Engine = typename P::Engine;
  using Real = typename P::Real;
  static constexpr u32 kRows = S::kRows / S::kWarpRows, kColumns = S::kColumns / S::kWarpColumns;
  static constexpr u32 kColumnStep = 4 * Engine::kSumsPerColumn;
  static constexpr u32 kLaneRows = kRows / 8, kLaneColumns = kColumns / kColumnStep;

 public:
  static constexpr u32 kSteps = S::kDepth / Engine::kDepthLanes;

  struct Factors {
    decltype(with_precision<Real>(typename P::Lhs{})) lhs[kLaneRows];
    decltype(with_precision<Real>(typename P::Rhs{})) rhs[kLaneColumns];
  };

  TF_INLINE Factors read(const typename P::Lhs* lhs, const typename P::Rhs* rhs, u32 step) const {
    const u32 depth = lane_ % Engine::kDepthLanes, first = step * Engine::kDepthLanes;
    lhs += S::Lhs::at(row_ + lane_ / 4, depth);
    rhs += S::Rhs::at(column_ + lane_ / Engine::kDepthLanes % kColumnStep, depth);
    Factors factors;
#pragma unroll
    for (u32 i = 0; i < kLaneRows; ++i) {
      factors.lhs[i] = factor<P::kConjugateLhs>(lhs[S::Lhs::at(8 * i, first)]);
    }
#pragma unroll
    for (u32 j = 0; j < kLaneColumns; ++j) {
      factors.rhs[j] = factor<P::kConjugateRhs>(rhs[S::Rhs::at(kColumnStep * j, first)]);
    }
    return factors;
  }

  TF_INLINE void add(const Factors& factors) { Engine::multiply(sums_, factors.lhs, factors.rhs); }

  TF_INLINE void write(typename P::Out* tile) const {
    tile += (row_ + lane_ / 4) * S::kOutPitch + column_ + lane_ % 4 * Engine::kSumsPerColumn;
#pragma unroll
    for (u32 i = 0; i < kLaneRows; ++i) {
#pragma unroll
      for (u32 j = 0; j < kLaneColumns; ++j) {
#pragma unroll
        for (u32 k = 0; k < Engine::kSumsPerColumn; ++k) {
          tile[8 * i * S::kOutPitch + kColumnStep * j + k] =
              convert<typename P::Out>(sums_[i][j][k]);
        }
      }
    }
  }

 private:
  template <bool Conjugate, class T>
  static TF_INLINE auto factor(T x) {
    return with_precision<Real>(conjugate_if<Conjugate>(x));
  }

  const u32 lane_ = threadIdx.x % 32;
  const u32 row_ = threadIdx.x / 32 / S::kWarpColumns * kRows;
  const u32 column_ = threadIdx.x / 32 % S::kWarpColumns * kColumns;
  typename P::Sum sums_[kLaneRows][kLaneColumns][Engine::kSumsPerColumn] = {};
};

// Leaves the tile at the start of shared memory, with rows kOutPitch apart, for all threads to see.
template <class P, class S, class Source>
TF_INLINE void multiply_tile(Source source) {
  using Warp = WarpProduct<P, S>;
  static_assert(Warp::kSteps % 2 == 0 && S::kStages >= 2);
  auto* const lhs = reinterpret_cast<typename P::Lhs*>(shared_memory());
  auto* const rhs = reinterpret_cast<typename P::Rhs*>(lhs + S::kStages * S::Lhs::kSize);
  const auto lhs_at = [&](u32 stage) { return lhs + stage * S::Lhs::kSize; };
  const auto rhs_at = [&](u32 stage) { return rhs + stage * S::Rhs::kSize; };

  u32 waiting = 0;  // Slices that were started and are not yet multiplied.
#pragma unroll 1
  for (u32 stage = 0; stage < S::kStages - 1; ++stage) {
    if (source.has_slice()) {
      source.load_lhs(lhs_at(stage));
      source.load_rhs(rhs_at(stage));
      source.advance();
      ++waiting;
    }
    commit_copies();
  }
  wait_for_copies<S::kStages - 2>();
  __syncthreads();

  // Factors are read a step ahead, across the barrier too, and no branch separates the copies from
  // the multiplications, so both hide behind them.
  Warp warp;
  u32 reading = 0, loading = S::kStages - 1;
  typename Warp::Factors factors[2] = {warp.read(lhs, rhs, 0)};
#pragma unroll 1
  for (; waiting > 0; --waiting) {
#pragma unroll
    for (u32 step = 0; step < Warp::kSteps; ++step) {
      if (step == Warp::kSteps - 1) {
        commit_copies();
        wait_for_copies<S::kStages - 2>();
        __syncthreads();
        loading = reading;
        reading = reading + 1 == S::kStages ? 0 : reading + 1;
      }
      factors[1 - step % 2] =
          warp.read(lhs_at(reading), rhs_at(reading), (step + 1) % Warp::kSteps);
      if (step == 0) source.load_lhs(lhs_at(loading));
      if (step == (Warp::kSteps > 2)) source.load_rhs(rhs_at(loading));
      warp.add(factors[step % 2]);
    }
    waiting += source.has_slice();
    source.advance();
  }

  wait_for_copies<0>();
  __syncthreads();
  warp.write(reinterpret_cast<typename P::Out*>(shared_memory()));
  __syncthreads();
}

}  // namespace tenferro
