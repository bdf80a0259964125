// The blocks that reduce one matrix together. Member b of P holds the columns b, b + P, ... in
// shared memory, and every member has a copy of the few vectors that a step needs. A cluster's
// members each have a mailbox in shared memory, and any other team has one in global memory.
#pragma once

#include "linalg/householder.cuh"

namespace tenferro {

// A real number on its way to other blocks. Each word carries half of its bits and the number of
// the step, so a reader knows when it has arrived, and neither side needs a fence.
struct alignas(16) Packet {
  u64 low, high;

  TF_INLINE bool is_of(u32 step) const { return low >> 32 == step + 1 && high >> 32 == step + 1; }
  TF_INLINE double value() const { return from_bits<double>(high << 32 | u32(low)); }
};

template <class T>
constexpr u32 kWords = 1 + kIsComplex<T>;

TF_INLINE void send(Packet* to, u32 position, double x, u32 step) {
  const u64 bits = from_bits<u64>(x), mark = u64{step + 1} << 32;
  store_relaxed(&to[position].low, mark | u32(bits), mark | bits >> 32);
}

template <class Real>
TF_INLINE void send(Packet* to, u32 position, Complex<Real> x, u32 step) {
  send(to, 2 * position, x.re, step), send(to, 2 * position + 1, x.im, step);
}

// The block waits for the values at the positions from `first` to `end`, and copies them.
template <u32 Threads, class T>
TF_INLINE void receive(T* to, const Packet* from, u32 first, u32 end, u32 step) {
  constexpr u32 kInFlight = 4;
  end *= kWords<T>;
  for (u32 at = first * kWords<T> + threadIdx.x; at < end; at += kInFlight * Threads) {
    Packet packets[kInFlight];
    for (bool are_here = false; !are_here;) {
      are_here = true;
#pragma unroll
      for (u32 i = 0; i < kInFlight; ++i) {
        if (at + i * Threads < end) {
          load_relaxed(&from[at + i * Threads].low, packets[i].low, packets[i].high);
        }
      }
#pragma unroll
      for (u32 i = 0; i < kInFlight; ++i) {
        are_here &= at + i * Threads >= end || packets[i].is_of(step);
      }
      if (!are_here) let_others_run();
    }
#pragma unroll
    for (u32 i = 0; i < kInFlight; ++i) {
      if (at + i * Threads < end) {
        reinterpret_cast<RealOf<T>*>(to)[at + i * Threads] = packets[i].value();
      }
    }
  }
}

// What the members tell each other of a row: its product with a vector, and its entry in the next
// column. Each then turns them into the factors of the next update.
template <class T>
struct alignas(sizeof(T) > 4 ? 16 : 8) Row {
  T product, entry;
};

// Of so many items, one for each thread. The other warps leave the schedulers to those.
TF_INLINE bool warp_has_any(u32 count) { return threadIdx.x / 32 * 32 < count; }

// A sum over the block, which every thread may read after a barrier.
template <u32 Threads, class Real>
struct BlockSum {
  Real of_warps[Threads / 32];

  // Only the first `count` threads have a term.
  TF_INLINE void add(Real x, u32 count) {
    if (warp_has_any(count)) x = lanes_sum<1, 32>(x);
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = x;
  }

  TF_INLINE Real total() const {
    Real sums[4] = {};
#pragma unroll
    for (u32 i = 0; i < Threads / 32; ++i) sums[i % 4] += of_warps[i];
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
};

// One block's share of a matrix. Its shared memory is mirrored in _plan/linalg/teams.py.
template <class P, class T = typename P::Working>
struct Member {
  static constexpr u32 kThreads = P::kThreads, kWarps = kThreads / 32;
  static constexpr u32 kAbreast = kIsComplex<T> ? 2 : 4;  // Columns in a pass, as registers allow.

  struct alignas(16) Scratch {
    BlockSum<kThreads, RealOf<T>> tail, overlap;
    T head;
    u32 ticket;
  };

  Columns<T> home;
  u32 height, width;
  u32 number, size;  // Of this member, and of its team.
  u32 count;         // Of its columns.
  u32 unstaged;      // So many stay at home, since they are the first to be eliminated.
  u32 pitch;
  Packet* mailbox;
  Row<T>* rows;
  T *x, *partials, *for_columns, *staged;

  static TF_INLINE Scratch& scratch() {
    static_assert(sizeof(Scratch) <= P::kScratchBytes);
    return *reinterpret_cast<Scratch*>(shared_memory());
  }

  static TF_INLINE Packet* own_mailbox() {
    return reinterpret_cast<Packet*>(shared_memory() + P::kScratchBytes);
  }

  TF_INLINE u32 own_packets() const {
    return P::kIsCluster * (4 * height + (P::kKind == kSvd) * (height + size)) * kWords<T>;
  }

  TF_INLINE Member(const Job<T>& job, u32 size, Packet* mailbox, u32 shared_bytes)
      : home(job[job.matrix->reflectors[0]]),
        height(job.matrix->is_tall ? job.matrix->columns : job.matrix->rows),
        width(job.matrix->columns),
        number(job.index),
        size(size),
        count((width - number + size - 1) / size),
        pitch((height + 7) / 16 * 16 + 8),  // 8 rows of 4 columns then meet no bank twice.
        mailbox(P::kIsCluster ? own_mailbox() : mailbox),
        rows(reinterpret_cast<Row<T>*>(own_mailbox() + own_packets())),
        x(reinterpret_cast<T*>(rows + height)),
        partials(x + height),
        for_columns(partials + count + 4 * kWarps),
        staged(for_columns + 2 * count) {
    const u32 room = reinterpret_cast<T*>(shared_memory() + shared_bytes) - staged;
    unstaged = count - min(count, room / pitch);
    for (u32 own = unstaged + threadIdx.x / 32; own < count; own += kWarps) {
      const T* from = home.column(index_of(own));
#pragma unroll 4
      for (u32 i = threadIdx.x % 32; i < height; i += 32) column(own)[i] = from[i];
    }
    for_each(0, own_packets(), [&](u32 i) { own_mailbox()[i] = {}; });
    for_each(0, height, [&](u32 i) { rows[i] = {}, x[i] = {}; });
    for_each(0, 2 * count, [&](u32 i) { for_columns[i] = {}; });
  }

  TF_INLINE u32 index_of(u32 own) const { return own * size + number; }

  TF_INLINE T* column(u32 own) const {
    return own < unstaged ? home.column(index_of(own)) : staged + (own - unstaged) * pitch;
  }

  template <class Visit>
  static TF_INLINE void for_each(u32 first, u32 end, Visit visit) {
    for (u32 i = first + threadIdx.x; i < end; i += kThreads) visit(i);
  }

  // The rows have two pages of the mailbox. Nobody can send for the step after the next before
  // everybody has sent for the next, and so has read this one's.
  TF_INLINE Packet* page(u32 step) const { return mailbox + step % 2 * 2 * height * kWords<T>; }

  TF_INLINE void share(u32 row, T Row<T>::* field, T value, u32 step) const {
    const u32 position = 2 * row + (field == &Row<T>::entry);
    if constexpr (P::kIsCluster) {
      for (u32 to = 0; to < size; ++to) send(in_block(page(step), to), position, value, step);
    } else if (size == 1) {
      rows[row].*field = value;
    } else {
      send(page(step), position, value, step);
    }
  }

  // After the pages: where a member collects everybody's parts of `rows_each` sums.
  TF_INLINE Packet* parts_for(u32 member, u32 rows_each) const {
    Packet* const parts = mailbox + 4 * height * kWords<T>;
    if constexpr (P::kIsCluster) return in_block(parts, member);
    return parts + member * rows_each * size * kWords<T>;
  }

  // Waits until the rows from `first` on have been shared.
  TF_INLINE void gather(u32 first, u32 step) const {
    if (size > 1) receive<kThreads>(&rows->product, page(step), 2 * first, 2 * height, step);
    __syncthreads();
  }

  // With few columns left, 2^this warps share each group of them.
  TF_INLINE u32 split_bits(u32 first) const {
    const u32 groups = (count - first + kAbreast - 1) / kAbreast;
    return groups > kWarps / 2 ? 0 : __clz(max(groups, 1u) - 1) - __clz(kWarps - 1);
  }

  // Updates the columns from `first` on, from the row `top` on: an entry gains its row's two fields
  // times those of `factors_of(own)`, or in an SVD only the first. It then multiplies the columns
  // by x, measures x, and ends with a barrier.
  template <class FactorsOf>
  TF_INLINE void update_and_multiply(u32 first, u32 top, FactorsOf factors_of) const {
    RealOf<T> tail = 0;
    for_each(top + 1, height, [&](u32 i) { tail += squared_magnitude(x[i]); });
    scratch().tail.add(tail, height - top - 1);
    if (threadIdx.x == 0) scratch().head = x[top];

    // A lane takes a row of several columns, so that it reads the vectors once for all of them.
    const u32 bits = split_bits(first), lane = threadIdx.x % 32;
    for (u32 item = threadIdx.x / 32; first + kAbreast * (item >> bits) < count; item += kWarps) {
      const u32 own = first + kAbreast * (item >> bits), part = item & (1 << bits) - 1;
      T sums[kAbreast] = {}, *entries[kAbreast];
      Row<T> factors[kAbreast];
      if (top + 32 * part < height) {
#pragma unroll
        for (u32 j = 0; j < kAbreast; ++j) {
          const u32 existing = min(own + j, count - 1);
          entries[j] = column(existing), factors[j] = factors_of(existing);
        }
        for (u32 row = top + 32 * part + lane; row < height; row += 32 << bits) {
          const Row<T> other = rows[row];
          const T multiplier = x[row];
          T updated[kAbreast];
#pragma unroll
          for (u32 j = 0; j < kAbreast; ++j) updated[j] = entries[j][row];
#pragma unroll
          for (u32 j = 0; j < kAbreast; ++j) {
            if (P::kKind == kEigh) multiply_add(updated[j], other.entry, factors[j].entry);
            multiply_add(updated[j], other.product, factors[j].product);
            multiply_add(sums[j], conjugate(updated[j]), multiplier);
            if (own + j < count) entries[j][row] = updated[j];
          }
        }
        sums[0] = transposed_sum(sums);
      }
      if (lane < min(u32{kAbreast}, count - own))
        partials[(own + lane - first << bits) + part] = sums[0];
    }
    __syncthreads();
  }

  // The reflector of x, as that measured it.
  TF_INLINE Reflector<T> reflector() const {
    return Reflector<T>::of(scratch().head, scratch().tail.total());
  }

  // What it found for a column.
  TF_INLINE T product(u32 first, u32 own) const {
    const u32 bits = split_bits(first);
    T sum{};
#pragma unroll 4
    for (u32 part = 0; part < 1 << bits; ++part) {
      accumulate(sum, partials[(own - first << bits) + part]);
    }
    return sum;
  }
};

}  // namespace tenferro
