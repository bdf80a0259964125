// A map (see map.cuh) that ends in a reduction, in one launch. P::write also returns the point's
// terms as P::Totals, P::combine joins two of those, and P::finish stores one.
//
// A block's threads form kSlots groups of kLanes; a group reduces kRepeats results. A long
// reduction is split over blockIdx.y. The block that finishes last joins the partials, in an order
// that does not depend on which block that is, so results repeat bit for bit.
#pragma once

#include "core/arrivals.cuh"
#include "core/index_map.cuh"
#include "core/packing.cuh"
#include "elementwise/math.cuh"

namespace tenferro {

template <class P>
class Reduction {
  using Index = typename P::Index;
  using Totals = typename P::Totals;
  static constexpr u32 kLanes = P::kInnerLanes * P::kOuterLanes;
  static constexpr u32 kResults = P::kSlots * P::kRepeats;  // Of a block.

 public:
  TF_INLINE explicit Reduction(Index results) : results_(results) { reset(); }

  TF_INLINE void gather_terms(typename P::Buffers buffers, Index terms) {
    if (!works()) return;
    constexpr u32 kChunk = kLanes * P::kUnroll;
#pragma unroll 1
    for (Index start = Index{blockIdx.y} * kChunk; start + lane() < terms;
         start += Index{gridDim.y} * kChunk) {
      const Index first = start + lane();
      const bool all_results = result(P::kRepeats - 1) < results_;
      if constexpr (P::kPacks) {
        // A whole group takes one branch, since the branches give its lanes different terms.
        if (all_results && start + kChunk <= terms && P::are_aligned(buffers)) {
          gather<P::kUnroll, kPackBytes, false>(P::as_aligned(buffers), start + lane() * kPackBytes,
                                                terms);
          continue;
        }
#pragma unroll 1
        for (u32 i = 0; i < P::kUnroll && first + i * kLanes < terms; i += kUnpackedBatch) {
          gather<kUnpackedBatch, 1, true>(buffers, first + i * kLanes, terms);
        }
      } else if (all_results && first + (kChunk - kLanes) < terms) {
        gather<P::kUnroll, 1, false>(buffers, first, terms);
      } else {
        gather<P::kUnroll, 1, true>(buffers, first, terms);
      }
    }
  }

  // Leaves each group's totals with its lane 0.
  TF_INLINE void join_lanes() {
    Totals* const mine = reinterpret_cast<Totals*>(shared_memory()) + threadIdx.x;
#pragma unroll
    for (u32 half = kLanes / 2; half > 0; half /= 2) {
      const u32 partner = half < P::kInnerLanes ? half : half * P::kSlots;
      if (works() && half <= lane() && lane() < 2 * half) {
        for_each_repeat([&](u32 r) { mine[r * P::kThreads] = totals_[r]; });
      }
      __syncthreads();
      if (lane() < half) {
        for_each_repeat(
            [&](u32 r) { totals_[r] = P::combine(totals_[r], mine[r * P::kThreads + partner]); });
      }
    }
  }

  // Returns false in every block but the last to arrive, which then holds all the partials.
  TF_INLINE bool join_partials(Totals* partials, u32* arrivals) {
    partials += u64{blockIdx.x} * gridDim.y * kResults + slot();
    if (lane() == 0) {
      for_each_repeat([&](u32 r) { partials[blockIdx.y * kResults + r * P::kSlots] = totals_[r]; });
      __threadfence();
    }
    if (!arrives_last(arrivals + blockIdx.x, gridDim.y)) return false;

    reset();
#pragma unroll 8
    for (u32 split = works() ? lane() : gridDim.y; split < gridDim.y; split += kLanes) {
      for_each_repeat([&](u32 r) {
        totals_[r] = P::combine(totals_[r], partials[split * kResults + r * P::kSlots]);
      });
    }
    join_lanes();
    return true;
  }

  TF_INLINE void finish(typename P::Buffers buffers) const {
    for_each_repeat([&](u32 r) {
      if (lane() == 0 && result(r) < results_) P::finish(buffers, {result(r), 0}, totals_[r]);
    });
  }

 private:
  // `Count` terms of each result, in runs of `Run` adjacent ones. Points past the end read the last
  // one again, and are then left out.
  template <u32 Count, u32 Run, bool NearEnd>
  TF_INLINE void gather(typename P::Buffers buffers, Index first, Index terms) {
    const auto term = [&](u32 i) -> Index { return first + (i / Run * Run * kLanes + i % Run); };
    const auto point = [&](u32 r, u32 i) -> typename P::Point {
      if (!NearEnd) return {result(r), term(i)};
      return {minimum<Index>(result(r), results_ - 1), minimum<Index>(term(i), terms - 1)};
    };
    typename P::Loaded loaded[P::kRepeats][Count];
    for_each_point<Count>([&](u32 r, u32 i) { loaded[r][i] = P::read(buffers, point(r, i)); });
    for_each_point<Count>([&](u32 r, u32 i) {
      if (NearEnd && !(result(r) < results_ && term(i) < terms)) return;
      totals_[r] = P::combine(totals_[r], P::write(buffers, point(r, i), loaded[r][i]));
    });
  }

  // Threads run through inner lanes, slots and outer lanes, as the input's memory does.
  static TF_INLINE u32 slot() { return threadIdx.x / P::kInnerLanes % P::kSlots; }
  static TF_INLINE u32 lane() {
    return threadIdx.x % P::kInnerLanes +
           threadIdx.x / (P::kInnerLanes * P::kSlots) * P::kInnerLanes;
  }
  static TF_INLINE bool works() { return lane() < kLanes; }
  static TF_INLINE Index result(u32 r) {
    return Index{blockIdx.x} * kResults + r * P::kSlots + slot();
  }

  TF_INLINE void reset() {
    for_each_repeat([&](u32 r) { totals_[r] = P::identity(); });
  }

  template <class Visit>
  static TF_INLINE void for_each_repeat(Visit visit) {
#pragma unroll
    for (u32 r = 0; r < P::kRepeats; ++r) visit(r);
  }

  template <u32 Count, class Visit>
  static TF_INLINE void for_each_point(Visit visit) {
    for_each_repeat([&](u32 r) {
#pragma unroll
      for (u32 i = 0; i < Count; ++i) visit(r, i);
    });
  }

  const Index results_;
  Totals totals_[P::kRepeats];
};

// `arrivals` holds a zero for each blockIdx.x.
template <class P>
TF_INLINE void reduce(typename P::Buffers buffers, typename P::Totals* partials, u32* arrivals,
                      u64 results, u64 terms) {
  Reduction<P> reduction(results);
  reduction.gather_terms(buffers, terms);
  reduction.join_lanes();
  if (gridDim.y == 1 || reduction.join_partials(partials, arrivals)) reduction.finish(buffers);
}

}  // namespace tenferro
