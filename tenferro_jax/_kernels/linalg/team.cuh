// The blocks that reduce one matrix together. Member b of P holds the columns b, b + P, ... in
// shared memory, and every member has a copy of the few vectors that a step needs.
#pragma once

#include "linalg/workspace.cuh"

namespace tenferro {

// A double on its way to other blocks. Each word carries half of it and the number of the step, so
// a reader knows when it has arrived, and neither side needs a fence.
struct alignas(16) Packet {
  u64 low, high;

  TF_INLINE bool is_of(u32 step) const { return low >> 32 == step + 1 && high >> 32 == step + 1; }
  TF_INLINE double value() const { return from_bits<double>(high << 32 | u32(low)); }
};

template <class T>
constexpr u32 kWords = sizeof(T) / sizeof(double);

TF_INLINE void send(Packet* to, u32 position, double x, u32 step) {
  const u64 bits = from_bits<u64>(x), mark = u64{step + 1} << 32;
  store_relaxed(&to[position].low, mark | u32(bits), mark | bits >> 32);
}

TF_INLINE void send(Packet* to, u32 position, Complex<double> x, u32 step) {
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
        reinterpret_cast<double*>(to)[at + i * Threads] = packets[i].value();
      }
    }
  }
}

// What the members tell each other of a row: its product with a vector, and its entry in the next
// column. Each then turns them into the factors of the next update.
template <class T>
struct alignas(16) Row {
  T product, entry;
};

// Over the lanes whose numbers differ in the bits from `First` to below `End`.
template <u32 First, u32 End, class T>
TF_INLINE T lanes_sum(T x) {
#pragma unroll
  for (u32 distance = First; distance < End; distance *= 2) {
    accumulate(x, shuffle(x, threadIdx.x % 32 ^ distance));
  }
  return x;
}

// A sum over the block, which every thread may read after a barrier.
template <u32 Threads>
struct BlockSum {
  double of_warps[Threads / 32];

  TF_INLINE void add(double x) {
    x = lanes_sum<1, 32>(x);
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = x;
  }

  TF_INLINE double total() const {
    double sums[4] = {};
#pragma unroll
    for (u32 i = 0; i < Threads / 32; ++i) sums[i % 4] += of_warps[i];
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
};

// One block's share of a matrix. A warp visits it in tiles of 8 rows and 4 columns.
// Its shared memory is mirrored in _plan/linalg/teams.py.
template <class P, class T = typename P::Wide>
struct Member {
  static constexpr u32 kThreads = P::kThreads, kWarps = kThreads / 32;

  struct alignas(16) Scratch {
    BlockSum<kThreads> tail, overlap;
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

  TF_INLINE Member(const Job<T>& job, u32 size, Packet* mailbox, u32 shared_bytes)
      : home(job[job.matrix->reflectors[0]]),
        height(job.matrix->is_tall ? job.matrix->columns : job.matrix->rows),
        width(job.matrix->columns),
        number(job.index),
        size(size),
        count((width - number + size - 1) / size),
        pitch((height + 7) / 16 * 16 + 8),  // A tile then meets no bank twice.
        mailbox(mailbox),
        rows(reinterpret_cast<Row<T>*>(shared_memory() + P::kScratchBytes)),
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
    if (size == 1) {
      rows[row].*field = value;
    } else {
      send(page(step), 2 * row + (field == &Row<T>::entry), value, step);
    }
  }

  // Waits until the rows from `first` on have been shared.
  TF_INLINE void gather(u32 first, u32 step) const {
    if (size > 1) receive<kThreads>(&rows->product, page(step), 2 * first, 2 * height, step);
    __syncthreads();
  }

  // With few columns left, 2^this warps share each four of them.
  TF_INLINE u32 split_bits(u32 first) const {
    const u32 groups = (count - first + 3) / 4;
    return groups > kWarps / 2 ? 0 : __clz(max(groups, 1u) - 1) - __clz(kWarps - 1);
  }

  // Updates the columns from `first` on by `update_of(own)(entry, row)`, from the row `top` on, and
  // multiplies them by x. It also measures x, and ends with a barrier.
  template <class UpdateOf>
  TF_INLINE void update_and_multiply(u32 first, u32 top, UpdateOf update_of) const {
    constexpr u32 kInFlight = kIsComplex<T> ? 2 : 4;
    double tail = 0;
    for_each(top + 1, height, [&](u32 i) { tail += squared_magnitude(x[i]); });
    scratch().tail.add(tail);
    if (threadIdx.x == 0) scratch().head = x[top];

    const u32 bits = split_bits(first), stride = 8 << bits, lane = threadIdx.x % 32;
    for (u32 item = threadIdx.x / 32; first + 4 * (item >> bits) < count; item += kWarps) {
      const u32 own = first + 4 * (item >> bits) + lane / 8, part = item & (1 << bits) - 1;
      T sums[2] = {};
      if (own < count) {
        T* const entries = column(own);
        const auto update = update_of(own);
        u32 row = (top & ~7u) + 8 * part + lane % 8;
        for (row += row < top ? stride : 0; row < height; row += kInFlight * stride) {
          T updated[kInFlight];
#pragma unroll
          for (u32 i = 0; i < kInFlight; ++i) {
            const u32 at = row + i * stride;
            if (at < height) updated[i] = entries[at];
          }
#pragma unroll
          for (u32 i = 0; i < kInFlight; ++i) {
            const u32 at = row + i * stride;
            if (at >= height) continue;
            update(updated[i], rows[at]);
            multiply_add(sums[i % 2], conjugate(updated[i]), x[at]);
          }
#pragma unroll
          for (u32 i = 0; i < kInFlight; ++i) {
            if (row + i * stride < height) entries[row + i * stride] = updated[i];
          }
        }
      }
      accumulate(sums[0], sums[1]);
      const T sum = lanes_sum<1, 8>(sums[0]);
      if (lane % 8 == 0 && own < count) partials[(own - first << bits) + part] = sum;
    }
    __syncthreads();
  }

  // What that found for a column.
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
