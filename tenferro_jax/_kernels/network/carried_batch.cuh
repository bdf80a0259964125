// Many small contractions that all keep one batch index, in one launch. Tables say what they are,
// so two compiled variants for each type serve every network.
//
// A block takes a few entries of the batch through every step, a level of independent steps at a
// time. A thread sums one element of a result for P::kEntriesPerThread entries.
#pragma once

#include "core/buffer_list.cuh"

namespace tenferro {

struct CarriedTensor {
  u64 address;       // In the buffer list, or in shared memory; in elements.
  u32 entry_stride;  // 0 for a factor without the batch index.
  u32 is_shared;
};

// A warp's part of one step. If only one factor has the batch index, it is lhs.
struct alignas(8) CarriedTask {
  CarriedTensor lhs, rhs, out;
  u32 first_thread;    // Among the step's, which run through its outputs and then the entries.
  u32 outputs, terms;  // For one entry.
  u32 first_offsets;   // The outputs' rows in the table of offsets, and then the terms'.
};

struct alignas(8) CarriedOffsets {
  u32 lhs, rhs, out, unused;
};

struct CarriedShape {
  u32 batch, entries_per_block, levels;

  // The table goes on with the number of tasks up to the end of each level.
  TF_INLINE u32 end_of(u32 level) const { return reinterpret_cast<const u32*>(this + 1)[level]; }
};

template <class P>
class CarriedBlock {
  using Element = typename P::Element;
  using Buffers = BufferList<P::kBuffers>;
  static constexpr u32 kEntries = P::kEntriesPerThread;

 public:
  TF_INLINE CarriedBlock(const CarriedOffsets* offsets, const Buffers& buffers, CarriedShape shape)
      : offsets_(offsets),
        buffers_(buffers),
        first_entry_(blockIdx.x * shape.entries_per_block),
        entries_(min(shape.entries_per_block, shape.batch - first_entry_)) {}

  TF_INLINE void run(const CarriedTask task, u32 lane) const {
    const u32 thread = task.first_thread + lane, first = thread / task.outputs * kEntries;
    if (first >= entries_) return;
    const CarriedOffsets start = offsets_[task.first_offsets + thread % task.outputs];
    Element sums[kEntries];
    if (task.rhs.entry_stride == 0) {
      sum_terms<true>(sums, task, start, first);
    } else {
      sum_terms<false>(sums, task, start, first);
    }
    Element* const out = origin(task.out) + start.out;
#pragma unroll
    for (u32 i = 0; i < kEntries; ++i) {
      if (first + i < entries_) out[(first + i) * task.out.entry_stride] = sums[i];
    }
  }

 private:
  // An entry past the end reads the last one again.
  template <bool SameRhs>
  TF_INLINE void sum_terms(Element (&sums)[kEntries], const CarriedTask& task, CarriedOffsets start,
                           u32 first) const {
    const CarriedOffsets* const terms = offsets_ + task.first_offsets + task.outputs;
    const Element* const lhs = origin(task.lhs) + start.lhs;
    const Element* const rhs = origin(task.rhs) + start.rhs;
#pragma unroll
    for (Element& sum : sums) sum = task.terms == 1 ? negative_zero<Element>() : Element{};
#pragma unroll P::kTermsInFlight
    for (u32 k = 0; k < task.terms; ++k) {
      const CarriedOffsets term = terms[k];
#pragma unroll
      for (u32 i = 0; i < kEntries; ++i) {
        const u32 entry = min(first + i, entries_ - 1);
        multiply_add(sums[i], lhs[entry * task.lhs.entry_stride + term.lhs],
                     rhs[(SameRhs ? 0 : entry * task.rhs.entry_stride) + term.rhs]);
      }
    }
  }

  // Where the block's first entry begins.
  TF_INLINE Element* origin(const CarriedTensor& tensor) const {
    if (tensor.is_shared) return reinterpret_cast<Element*>(shared_memory()) + tensor.address;
    return buffers_.template at<Element>(tensor.address) + first_entry_ * tensor.entry_stride;
  }

  const CarriedOffsets* const offsets_;
  const Buffers& buffers_;
  const u32 first_entry_, entries_;
};

template <class P>
TF_INLINE void carried_batch(const CarriedShape* shape, const CarriedTask* tasks,
                             const CarriedOffsets* offsets,
                             const BufferList<P::kBuffers>& buffers) {
  constexpr u32 kLanes = 32;
  const CarriedBlock<P> block(offsets, buffers, *shape);
  for (u32 level = 0, begin = 0; level < shape->levels; ++level) {
    const u32 end = shape->end_of(level);
    for (u32 task = begin + threadIdx.x / kLanes; task < end; task += P::kThreads / kLanes) {
      block.run(tasks[task], threadIdx.x % kLanes);
    }
    begin = end;
    __syncthreads();
  }
}

}  // namespace tenferro
