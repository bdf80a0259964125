// A contraction in one pass, whatever the order of its axes.
//
// A block owns one tile of the result. It streams the operands' tiles through shared memory, each
// read in its own memory order, and multiplies them as a batch of matrices in registers. It then
// restages the sums in shared memory, to write them in the result's order. A long sum is split
// over blockIdx.y, and each part writes a result of its own.
#pragma once

#include "engines.cuh"
#include "epilogue.cuh"
#include "tile.cuh"

namespace tenferro {

// How workers divide a tile's batch, rows, columns or depth. Of its Size positions, a thread
// takes Count: first, first + Step, ...
template <u32 Size, u32 Workers, u32 Lanes, u32 Count>
struct Share {
  static constexpr u32 kWorkers = Workers, kCount = Count, kStep = Workers * Lanes;
  u32 first;

  TF_INLINE Share(u32 worker, u32 lane) : first(worker % Workers * Lanes + lane) {}

  TF_INLINE bool has(u32 i) const { return (i + 1) * kStep <= Size || first + i * kStep < Size; }

  template <class Map>
  TF_INLINE u32 offset(u32 i) const {
    return Map::template at_step<kStep>(first, i);
  }
};

// One thread's part of the block's product.
template <class P>
class Product {
  using Engine = typename P::Engine;
  using Batch = typename P::Batch;
  using Rows = typename P::Rows;
  using Columns = typename P::Columns;
  using Depth = typename P::Depth;
  using Sum = typename P::Sum;

 public:
  TF_INLINE Product() {
    for_each_sum(
        [](Sum& sum, u32, u32, u32, u32) { sum = P::kSingleTerm ? negative_zero<Sum>() : Sum{}; });
  }

  TF_INLINE void multiply(const typename P::Lhs* lhs, const typename P::Rhs* rhs) {
    if (!works()) return;
#pragma unroll
    for (u32 k = 0; k < Depth::kCount; ++k) {
#pragma unroll
      for (u32 b = 0; b < Batch::kCount; ++b) {
        decltype(with_precision<typename P::Real>(*lhs)) a[Rows::kCount];
        decltype(with_precision<typename P::Real>(*rhs)) c[Columns::kCount];
        read<typename P::LhsCopy, P::kConjugateLhs>(a, lhs, rows_, b, k);
        read<typename P::RhsCopy, P::kConjugateRhs>(c, rhs, columns_, b, k);
        Engine::multiply(sums_[b], a, c);
      }
    }
  }

  // Workers that share the depth write one copy of the result's tile each.
  TF_INLINE void stage(typename P::Out* copies) {
    using Copy = typename P::OutCopy;
    if (!works()) return;
    copies += depth_worker() * Copy::kSize;
    for_each_sum([&](Sum& sum, u32 b, u32 i, u32 j, u32 neighbour) {
      const Columns columns(column_worker(), depth_lane() * Engine::kSumsPerColumn + neighbour);
      if (!(batch_.has(b) && rows_.has(i) && columns.has(j))) return;
      copies[batch_.template offset<typename Copy::Batch>(b) +
             rows_.template offset<typename Copy::Rows>(i) +
             columns.template offset<typename Copy::Columns>(j)] = convert<typename P::Out>(sum);
    });
  }

 private:
  // Workers are numbered with rows running fastest, then columns, batch and depth.
  static TF_INLINE u32 row_worker() { return threadIdx.x / Engine::kLanes; }
  static TF_INLINE u32 column_worker() { return row_worker() / Rows::kWorkers; }
  static TF_INLINE u32 batch_worker() { return column_worker() / Columns::kWorkers; }
  static TF_INLINE u32 depth_worker() { return batch_worker() / Batch::kWorkers; }
  static TF_INLINE u32 side_lane() { return threadIdx.x % Engine::kLanes / Engine::kDepthLanes; }
  static TF_INLINE u32 depth_lane() { return threadIdx.x % Engine::kDepthLanes; }
  static TF_INLINE bool works() { return depth_worker() < Depth::kWorkers; }

  template <class Copy, bool Conjugate, class Value, class T, class Side>
  TF_INLINE void read(Value (&values)[Side::kCount], const T* copy, Side side, u32 b, u32 k) const {
    copy += batch_.template offset<typename Copy::Batch>(b) +
            depth_.template offset<typename Copy::Depth>(k);
#pragma unroll
    for (u32 i = 0; i < Side::kCount; ++i) {
      const bool exists = batch_.has(b) && depth_.has(k) && side.has(i);
      const T value = exists ? copy[side.template offset<typename Copy::Side>(i)] : T{};
      values[i] = with_precision<typename P::Real>(conjugate_if<Conjugate>(value));
    }
  }

  template <class Visit>
  TF_INLINE void for_each_sum(Visit visit) {
#pragma unroll
    for (u32 b = 0; b < Batch::kCount; ++b) {
#pragma unroll
      for (u32 i = 0; i < Rows::kCount; ++i) {
#pragma unroll
        for (u32 j = 0; j < Columns::kCount; ++j) {
#pragma unroll
          for (u32 n = 0; n < Engine::kSumsPerColumn; ++n) visit(sums_[b][i][j][n], b, i, j, n);
        }
      }
    }
  }

  const Batch batch_{batch_worker(), 0};
  const Rows rows_{row_worker(), side_lane()};
  const Columns columns_{column_worker(), side_lane()};
  const Depth depth_{depth_worker(), depth_lane()};
  Sum sums_[Batch::kCount][Rows::kCount][Columns::kCount][Engine::kSumsPerColumn];
};

template <class P>
TF_INLINE void tiled(const typename P::Lhs* __restrict__ lhs,
                     const typename P::Rhs* __restrict__ rhs, const typename P::Out* alpha,
                     const typename P::Out* beta, typename P::Out* __restrict__ out) {
  using Out = typename P::Out;
  // The block's n-th slice of the sum passes through stage n % kStages.
  const auto lhs_copy = [](u32 n) {
    return reinterpret_cast<typename P::Lhs*>(shared_memory() + n % P::kStages * P::kStageBytes);
  };
  const auto rhs_copy = [&](u32 n) {
    return reinterpret_cast<typename P::Rhs*>(reinterpret_cast<char*>(lhs_copy(n)) + P::kLhsBytes);
  };
  // The parts of a split sum interleave, so that blocks running together read neighbouring data.
  const u32 part = P::kParts > 1 ? blockIdx.y : 0;
  const u32 slices = (P::kSlices - part + P::kParts - 1) / P::kParts;
  // Tiles for the tensor cores often have short runs, and neighbouring blocks want the rest.
  constexpr bool kWholeLines = P::Engine::kLanes > 1 && P::kParts == 1;
  const auto fetch = [&](u32 n) {
    if (n < slices) {
      const Place place{blockIdx.x, part + n * P::kParts};
      load_tile<typename P::LhsWalk, kWholeLines>(lhs_copy(n), lhs, place);
      load_tile<typename P::RhsWalk, kWholeLines>(rhs_copy(n), rhs, place);
    }
    commit_copies();
  };

  constexpr u32 kAhead = P::kStages - 1;
#pragma unroll 1
  for (u32 n = 0; n < kAhead; ++n) fetch(n);
  Product<P> product;
#pragma unroll 1
  for (u32 n = 0; n < slices; ++n) {
    wait_for_copies<kAhead - 1>();
    __syncthreads();
    if constexpr (P::kSlices > kAhead * P::kParts) {
      fetch(n + kAhead);
    } else {
      commit_copies();  // Everything is on its way; an empty group keeps the count.
    }
    product.multiply(lhs_copy(n), rhs_copy(n));
  }
  __syncthreads();

  Out* const sums = reinterpret_cast<Out*>(shared_memory());
  product.stage(sums);
  fold_copies<P::kThreads>(sums, P::Depth::kWorkers, P::OutCopy::kSize);
  const Epilogue<P> epilogue(alpha, beta);
  store_tile<typename P::OutWalk>(out, sums, Place{blockIdx.x, part},
                                  [&](Out& element, Out sum) { epilogue.store(element, sum); });
}

}  // namespace tenferro
