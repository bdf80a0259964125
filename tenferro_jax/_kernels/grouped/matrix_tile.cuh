// One tile of a matrix product, on the main loop.
//
// A shape S gives kM, kN and kK, the extents of a K-tile; kWarpsM and kWarpsN,
// the warps along M and N; kStages; the layouts Lhs and Rhs of a K-tile; and kOutPitch.
#pragma once

#include "core/mma.cuh"
#include "grouped/main_loop.cuh"

namespace tenferro {

// One operand's K-tile in shared memory. It keeps the order that it has in global memory.
template <u32 MN, u32 K, bool KMajor, u32 Pitch>
struct KTileLayout {
  static constexpr bool kKMajor = KMajor;
  static constexpr u32 kInner = KMajor ? K : MN, kOuter = KMajor ? MN : K;
  static constexpr u32 kPitch = Pitch, kSize = kOuter * Pitch;

  static TF_INLINE u32 at(u32 mn, u32 k) { return KMajor ? mn * Pitch + k : k * Pitch + mn; }
};

// A warp's share of the tile. Its lanes form 8 rows of 4, with either atom.
template <class P, class S>
class MatrixWarpTile {
  using Atom = typename P::Atom;
  using Real = typename P::Real;
  static constexpr u32 kM = S::kM / S::kWarpsM, kN = S::kN / S::kWarpsN;
  static constexpr u32 kStepN = 4 * Atom::kAccumulatorsPerN;
  static constexpr u32 kLaneM = kM / 8, kLaneN = kN / kStepN;

 public:
  static constexpr u32 kSteps = S::kK / Atom::kKLanes;

  struct Fragments {
    decltype(with_precision<Real>(typename P::Lhs{})) lhs[kLaneM];
    decltype(with_precision<Real>(typename P::Rhs{})) rhs[kLaneN];
  };

  TF_INLINE Fragments read(const typename P::Lhs* lhs, const typename P::Rhs* rhs, u32 step) const {
    const u32 k = lane_ % Atom::kKLanes, first = step * Atom::kKLanes;
    lhs += S::Lhs::at(row_ + lane_ / 4, k);
    rhs += S::Rhs::at(column_ + lane_ / Atom::kKLanes % kStepN, k);
    Fragments fragments;
#pragma unroll
    for (u32 i = 0; i < kLaneM; ++i) {
      fragments.lhs[i] = element<P::kConjugateLhs>(lhs[S::Lhs::at(8 * i, first)]);
    }
#pragma unroll
    for (u32 j = 0; j < kLaneN; ++j) {
      fragments.rhs[j] = element<P::kConjugateRhs>(rhs[S::Rhs::at(kStepN * j, first)]);
    }
    Atom::template prepare<typename P::Lhs>(fragments.lhs);
    return fragments;
  }

  TF_INLINE void add(const Fragments& fragments) {
    Atom::multiply(accumulators_, fragments.lhs, fragments.rhs);
  }

  TF_INLINE void negate_sum() {
#pragma unroll
    for (u32 i = 0; i < kLaneM; ++i) {
#pragma unroll
      for (u32 j = 0; j < kLaneN; ++j) {
#pragma unroll
        for (auto& x : accumulators_[i][j]) {
          if constexpr (kIsComplex<typename P::Accumulator>) {
            x = {-x.re, -x.im};
          } else {
            x = -x;
          }
        }
      }
    }
  }

  TF_INLINE void write(typename P::Out* tile) const {
    tile += (row_ + lane_ / 4) * S::kOutPitch + column_ + lane_ % 4 * Atom::kAccumulatorsPerN;
#pragma unroll
    for (u32 i = 0; i < kLaneM; ++i) {
#pragma unroll
      for (u32 j = 0; j < kLaneN; ++j) {
#pragma unroll
        for (u32 k = 0; k < Atom::kAccumulatorsPerN; ++k) {
          tile[8 * i * S::kOutPitch + kStepN * j + k] =
              convert<typename P::Out>(accumulators_[i][j][k]);
        }
      }
    }
  }

 private:
  template <bool Conjugate, class T>
  static TF_INLINE auto element(T x) {
    return with_precision<Real>(conjugate_if<Conjugate>(x));
  }

  const u32 lane_ = threadIdx.x % 32;
  const u32 row_ = threadIdx.x / 32 / S::kWarpsN * kM;
  const u32 column_ = threadIdx.x / 32 % S::kWarpsN * kN;
  typename P::Accumulator accumulators_[kLaneM][kLaneN][Atom::kAccumulatorsPerN] = {};
};

// Leaves the tile at the start of shared memory, with rows kOutPitch apart, for all threads to see.
// With P::kIsSigned, the first `negated` K-tiles are subtracted.
template <class P, class S, class Source>
TF_INLINE void multiply_tile(Source source, u32 negated) {
  using KTiles = Stages<P, S::Lhs::kSize * sizeof(typename P::Lhs),
                        S::Rhs::kSize * sizeof(typename P::Rhs), S::kStages>;
  MatrixWarpTile<P, S> product;
  MainLoop<KTiles, Source, MatrixWarpTile<P, S>> loop(source, product);
#pragma unroll 1
  while (loop.has_k_tile()) {
    loop.multiply_k_tile();
    if constexpr (P::kIsSigned) {
      if (--negated == 0) product.negate_sum();  // From 0 it wraps round, and never gets there.
    }
  }

  wait_for_copies<0>();
  __syncthreads();
  product.write(reinterpret_cast<typename P::Out*>(shared_memory()));
  __syncthreads();
}

}  // namespace tenferro
