// The step that a block of small_steps.cuh works on, as its shared memory describes it.
#pragma once

#include "contraction/direct_axis.cuh"
#include "core/buffer_list.cuh"

namespace tenferro {

// out = lhs . rhs + addend. If only one factor is complex, it is lhs.
struct SmallStep {
  enum Flag : u32 {
    kLhsComplex = 1,
    kRhsComplex = 2,
    kOutComplex = 4,
    kAdds = 8,
    kSharesAdjacent = 16,  // Adjacent threads share a sum; otherwise they take adjacent elements.
    kInWarpTiles = 32,     // Otherwise it is done by elements.
  };

  u64 lhs, rhs, addend, out;  // Addresses in the buffer list, in bytes.
  u32 cold_bytes[2];          // The size of each factor that comes from outside the launch.
  u32 writers[3];             // The steps that write lhs, rhs and the addend,
  u32 writer_blocks[3];       // and how many blocks they have: 0 if there is nothing to wait for.
  u32 first_block;
  u32 outputs;          // Elements of the result, or its warp tiles.
  u32 split_k;          // Threads that share one element, or warps one tile: a power of two.
  u32 rounds;           // Elements for each thread, or tiles for each warp; 1 if K is split.
  u32 m, n, k;          // The product of the extents in each role.
  u32 m_rank, n_rank;   // In warp tiles, the axes of M come first, then N's, then the batch's.
  u32 kept_rank, rank;  // The summed axes come last.
  u32 flags;
};

struct alignas(8) FactorOffsets {
  u32 lhs, rhs;
};

template <class P>
struct alignas(16) CurrentStep {
  SmallStep step;
  DirectAxis axes[P::kMostAxes];
  u32 ticket;

  static TF_INLINE CurrentStep& get() { return *reinterpret_cast<CurrentStep*>(shared_memory()); }

  // The rest of shared memory: P::kScratchBytes, and then the offsets of every term.
  TF_INLINE char* scratch() { return shared_memory() + P::kStepBytes; }
  TF_INLINE FactorOffsets* term_offsets() {
    return reinterpret_cast<FactorOffsets*>(scratch() + P::kScratchBytes);
  }

  // Calls visit(axis, coordinate) for each axis that `index` runs through, the fastest first.
  template <class Visit>
  TF_INLINE void for_coordinates(u32 index, u32 first_axis, u32 end_axis, Visit visit) const {
#pragma unroll 1
    for (u32 i = first_axis; i < end_axis; ++i) visit(axes[i], axes[i].take(index));
  }

  TF_INLINE FactorOffsets offsets_of(u32 index, u32 first_axis, u32 end_axis) const {
    FactorOffsets offsets{};
    for_coordinates(index, first_axis, end_axis, [&](const DirectAxis& axis, u32 coordinate) {
      offsets.lhs += coordinate * axis.lhs_stride;
      offsets.rhs += coordinate * axis.rhs_stride;
    });
    return offsets;
  }

  template <class Out, class Sum>
  TF_INLINE void store(const BufferList<P::kBuffers>& buffers, u32 offset, Sum sum) const {
    const auto element = [&](u64 address) -> Out& {
      return reinterpret_cast<Out*>(buffers.template at<char>(address))[offset];
    };
    Wide<Out> value = convert<Wide<Out>>(sum);
    if (step.flags & SmallStep::kAdds) accumulate(value, as<Wide<Out>>(element(step.addend)));
    element(step.out) = as<Out>(value);
  }
};

}  // namespace tenferro
