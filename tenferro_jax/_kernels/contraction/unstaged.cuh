// A contraction whose fragments come straight from global memory, for tensors that fit the L2
// cache.
//
// Latency decides there, so nothing waits for a tile to pass through shared memory. A team takes
// one tile of the result into its registers: a warp on the tensor cores, or else a few lanes that
// share the sum. Several teams of a block may share a tile too, each with a slice of K. Each side
// is one flat index, so odd extents waste nothing.
#pragma once

#include "core/epilogue.cuh"
#include "core/index_map.cuh"
#include "core/mma.cuh"

namespace tenferro {

// A thread's positions along M or N: first, first + Step, ...
template <u32 Size, u32 Step, u32 Count>
struct Positions {
  static constexpr u32 kCount = Count;
  u32 first;

  TF_INLINE bool has(u32 i, u32 neighbour = 0) const { return first + i * Step + neighbour < Size; }

  // One beyond the side repeats its last. What is computed there is never written.
  TF_INLINE u32 at(u32 i, u32 neighbour = 0) const {
    return min(first + i * Step + neighbour, Size - 1);
  }
};

// A thread's rows of lhs, or its columns of rhs.
template <class P, class Map, bool Conjugate, class T, u32 Count>
struct Lines {
  using Value = decltype(with_precision<typename P::Real>(T{}));
  const T* starts[Count];

  template <class Side>
  TF_INLINE Lines(const T* tensor, u32 batch, Side side) {
#pragma unroll
    for (u32 i = 0; i < Count; ++i)
      starts[i] = tensor + (Map::Batch::at(batch) + Map::MN::at(side.at(i)));
  }

  TF_INLINE void read(T (&entries)[Count], u32 k, bool exists) const {
    const u32 offset = Map::K::at(k);
#pragma unroll
    for (u32 i = 0; i < Count; ++i) entries[i] = exists ? starts[i][offset] : T{};
  }

  static TF_INLINE void widen(Value (&fragment)[Count], const T (&entries)[Count]) {
#pragma unroll
    for (u32 i = 0; i < Count; ++i) {
      fragment[i] = with_precision<typename P::Real>(conjugate_if<Conjugate>(entries[i]));
    }
  }
};

template <class P>
class UnstagedTile {
  using Atom = typename P::Atom;
  using Accumulator = typename P::Accumulator;
  using M = typename P::M;
  using N = typename P::N;

  static constexpr u32 kTeam = Atom::kMnLanes * P::kKLanes,
                       kSliceThreads = P::kThreads / P::kSlices;
  static constexpr u32 kPerN = Atom::kAccumulatorsPerN, kSums = M::kCount * N::kCount * kPerN;

 public:
  TF_INLINE void multiply(const typename P::Lhs* lhs, const typename P::Rhs* rhs) {
    using Rows = Lines<P, typename P::LhsMap, P::kConjugateLhs, typename P::Lhs, M::kCount>;
    using Columns = Lines<P, typename P::RhsMap, P::kConjugateRhs, typename P::Rhs, N::kCount>;
    constexpr u32 kStride = P::kSlices * P::kKLanes, kRound = P::kInFlight * kStride;
    constexpr u32 kRounds = (P::kTerms + kRound - 1) / kRound;
    const Rows rows(lhs, batch_, m_);
    const Columns columns(rhs, batch_, N{P::FirstN::at(tile_) + mn_lane_});
    for_each_sum([](Accumulator& sum, u32, u32, u32) {
      sum = P::kTerms == 1 ? negative_zero<Accumulator>() : Accumulator{};
    });
#pragma unroll 1
    for (u32 round = 0; round < kRounds; ++round) {
      typename P::Lhs a[P::kInFlight][M::kCount];
      typename P::Rhs b[P::kInFlight][N::kCount];
#pragma unroll
      for (u32 i = 0; i < P::kInFlight; ++i) {
        const u32 k = opaque<kRounds>(round) * kRound + i * kStride + slice_ * P::kKLanes + k_lane_;
        const bool exists =
            (kRounds - 1) * kRound + (i + 1) * kStride <= P::kTerms || k < P::kTerms;
        rows.read(a[i], k, exists), columns.read(b[i], k, exists);
      }
#pragma unroll
      for (u32 i = 0; i < P::kInFlight; ++i) {
        typename Rows::Value x[M::kCount];
        typename Columns::Value y[N::kCount];
        Rows::widen(x, a[i]), Columns::widen(y, b[i]);
        Atom::multiply(sums_, x, y);
      }
    }
  }

  // Adds up the lanes' and the slices' sums. Each slice stores its share of the totals.
  TF_INLINE void store(typename P::Out* out, Epilogue<P> epilogue) {
    using Map = typename P::OutMap;
    constexpr bool kLanesShareSums = Atom::kLanes == 1;
    auto* const shared =
        reinterpret_cast<Accumulator*>(shared_memory()) + threadIdx.x % kSliceThreads;
    for_each_sum([&](Accumulator& sum, u32 number, u32, u32) {
      if constexpr (kLanesShareSums) sum = lanes_sum<1, P::kKLanes>(sum);
      if constexpr (P::kSlices > 1) shared[(slice_ * kSums + number) * kSliceThreads] = sum;
    });
    if constexpr (P::kSlices > 1) __syncthreads();
    if (number_ >= P::kTiles || (kLanesShareSums && k_lane_ > 0)) return;

    const N n{P::FirstN::at(tile_) + (kLanesShareSums ? 0 : kPerN * k_lane_)};
    for_each_sum([&](Accumulator& sum, u32 number, u32 i, u32 j) {
      const u32 neighbour = number % kPerN;
      if (number % P::kSlices != slice_ || !m_.has(i) || !n.has(j, neighbour)) return;
      if constexpr (P::kSlices > 1) {
        sum = shared[number * kSliceThreads];
#pragma unroll
        for (u32 slice = 1; slice < P::kSlices; ++slice) {
          accumulate(sum, shared[(slice * kSums + number) * kSliceThreads]);
        }
      }
      const u32 offset =
          Map::Batch::at(batch_) + Map::M::at(m_.at(i)) + Map::N::at(n.at(j, neighbour));
      epilogue.store(out[offset], convert<typename P::Out>(sum));
    });
  }

 private:
  template <class Visit>
  TF_INLINE void for_each_sum(Visit visit) {
#pragma unroll
    for (u32 number = 0; number < kSums; ++number) {
      const u32 i = number / kPerN / N::kCount, j = number / kPerN % N::kCount;
      visit(sums_[i][j][number % kPerN], number, i, j);
    }
  }

  const u32 slice_ = P::kSlices > 1 ? threadIdx.x / kSliceThreads : 0;
  const u32 k_lane_ = threadIdx.x % P::kKLanes, mn_lane_ = threadIdx.x % kTeam / P::kKLanes;
  // A team beyond the last tile repeats it, since the block waits and the warp shuffles together.
  const u32 number_ = (blockIdx.x * kSliceThreads + threadIdx.x % kSliceThreads) / kTeam;
  const u32 tile_ = min(number_, u32{P::kTiles} - 1), batch_ = P::Batch::at(tile_);
  const M m_{P::FirstM::at(tile_) + mn_lane_};
  Accumulator sums_[M::kCount][N::kCount][kPerN];
};

template <class P>
TF_INLINE void unstaged(const typename P::Lhs* __restrict__ lhs,
                        const typename P::Rhs* __restrict__ rhs, const typename P::Out* alpha,
                        const typename P::Out* beta, typename P::Out* __restrict__ out) {
  UnstagedTile<P> tile;
  tile.multiply(lhs, rhs);
  tile.store(out, Epilogue<P>(alpha, beta));
}

}  // namespace tenferro
