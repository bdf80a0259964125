// Many small contractions, some of which need the results of others, in one launch. Tables say
// what they are, so a few compiled variants for each type serve every network.
//
// Each block does a part of one step, and waits until the steps that write its operands have
// counted all their blocks as done. Blocks take their work by ticket, in the order of the steps:
// whatever a block waits for has started, so there is no deadlock. While it waits, it has already
// worked out its addresses.
#pragma once

#include "network/by_elements.cuh"
#include "network/by_warp_tiles.cuh"

namespace tenferro {

struct alignas(4) BlockEntry {
  u16 step, first_axis;
};

template <class P>
class SmallStepBlock {
  using Buffers = BufferList<P::kBuffers>;
  static_assert(sizeof(CurrentStep<P>) <= P::kStepBytes);

 public:
  // The counters are one for the tickets, then one for each step.
  TF_INLINE SmallStepBlock(const SmallStep* steps, const DirectAxis* axes, const BlockEntry* blocks,
                           u32* counters)
      : done_(counters + 1) {
    if (threadIdx.x == 0) {
      prefetch(blocks + blockIdx.x);  // The ticket will be close to it.
      current().ticket = atomicAdd(counters, 1u);
    }
    __syncthreads();
    const BlockEntry entry = blocks[current().ticket];
    number_ = entry.step;
    if (threadIdx.x < P::kMostAxes)
      current().axes[threadIdx.x] = axes[entry.first_axis + threadIdx.x];
    if (threadIdx.x == P::kThreads - 1) current().step = steps[number_];
    __syncthreads();
  }

  TF_INLINE void run(const Buffers& buffers) {
    if constexpr (P::kHasWarpTiles) {
      const u32 flags = current().step.flags;
      if (flags & SmallStep::kInWarpTiles) {
        if (kIsComplex<typename P::Accumulator> && flags & SmallStep::kOutComplex) {
          return run_as<ByWarpTiles<P, typename P::Accumulator>>(buffers);
        }
        return run_as<ByWarpTiles<P, typename P::Real>>(buffers);
      }
    }
    run_as<ByElements<P>>(buffers);
  }

 private:
  static TF_INLINE CurrentStep<P>& current() { return CurrentStep<P>::get(); }

  static TF_INLINE void warm_up(const char* tensor, u32 bytes, u32 block) {
    constexpr u32 kLineBytes = 128;
    const u32 offset = (block * P::kThreads + threadIdx.x) * kLineBytes;
    if (offset < bytes) prefetch(tensor + offset);
  }

  template <class Part>
  TF_INLINE void run_as(const Buffers& buffers) {
    const SmallStep& step = current().step;
    const u32 block = current().ticket - step.first_block;
    const char* const lhs = buffers.template at<char>(step.lhs);
    const char* const rhs = buffers.template at<char>(step.rhs);
    warm_up(lhs, step.cold_bytes[0], block);
    warm_up(rhs, step.cold_bytes[1], block);

    Part part(block);
    for (u32 term = threadIdx.x; term < step.k; term += P::kThreads) {
      current().term_offsets()[term] = current().offsets_of(term, step.kept_rank, step.rank);
    }

    if (threadIdx.x < 3 && step.writer_blocks[threadIdx.x]) {
      acquire_wait(done_ + step.writers[threadIdx.x], step.writer_blocks[threadIdx.x]);
    }
    __syncthreads();
    part.run(lhs, rhs, buffers);
    __syncthreads();
    if (threadIdx.x == 0) release_increment(done_ + number_);
  }

  u32* const done_;
  u32 number_;
};

template <class P>
TF_INLINE void small_steps(const SmallStep* steps, const DirectAxis* axes, const BlockEntry* blocks,
                           const BufferList<P::kBuffers>& buffers) {
  u32* const counters = static_cast<u32*>(buffers.buffers[P::kBuffers - 1]);
  SmallStepBlock<P>(steps, axes, blocks, counters).run(buffers);
}

}  // namespace tenferro
