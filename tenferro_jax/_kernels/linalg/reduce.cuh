// Householder reduction to a real tridiagonal or bidiagonal matrix, with the matrix on the chip.
//
// Its time is latency, so a step does all that it can between two exchanges. It multiplies by the
// next column before the reflector is known, and corrects for the reflector's shift afterwards. It
// also leaves its update to the next step, which visits every entry anyway.
#pragma once

#include "linalg/team.cuh"

namespace tenferro {

// Writes a reflector as a QR would have it in column j: the vector from row j on, zeros above it,
// and tau on the diagonal of the panel's T. `entry(i)` gives the vector before its shift.
template <class P, class T, class Entry>
TF_INLINE void record(Columns<T> reflectors, u32 j, u32 height, Reflector<T> reflector,
                      Entry entry) {
  Member<P>::for_each(j / kPanel * kPanel, height,
                      [&](u32 i) { reflectors(i, j) = i < j ? T{} : entry(i); });
  if (threadIdx.x == 0) tau_of(reflectors, j) = reflector.tau;
}

// Step k reflects the rows and columns from k on, and so clears what column k - 1 has there. With
// p = tau A v and w = p - (v^H p) conj(tau) v / 2, that subtracts v w^H + w v^H.
template <class P, class T>
TF_INLINE void tridiagonalise(const Job<T>& job, const Member<P>& member) {
  auto& scratch = member.scratch();
  const u32 side = member.width;
  const auto rows = member.rows;  // Between the steps they hold w and v.
  const Spectrum spectrum = job.spectrum();
  const Columns<T> reflectors = job[job.matrix->reflectors[1]];
  const bool stays_to_the_end = member.index_of(member.count - 1) == side - 1;

  for (u32 k = 0, first = 0; k < side; ++k) {
    member.update_and_multiply(first, k, [&](u32 own) {
      const Row<T> row = rows[member.index_of(own)];
      return Row<T>{negated(conjugate(row.entry)), negated(conjugate(row.product))};
    });
    member.for_each(first, member.count, [&](u32 own) {
      const u32 j = member.index_of(own);
      member.share(j, &Row<T>::product, member.product(first, own), k);
      member.share(j, &Row<T>::entry, conjugate(member.column(own)[k]), k);
    });
    first += member.index_of(first) == k;
    // The others no longer wait for it, so it could miss what they send.
    if (first == member.count && !stays_to_the_end) return;

    const bool is_busy = warp_has_any(side - k);
    const auto reflector = is_busy ? member.reflector() : Reflector<T>{};
    const T head = reflector.shifted(scratch.head);
    const auto v = [&](u32 i) { return i == k ? head : member.x[i]; };
    const auto a_v = [&](Row<T> row) {
      multiply_add(row.product, reflector.shift, row.entry);
      return row.product;
    };
    member.gather(k, k);
    T overlap{};
    member.for_each(k, side, [&](u32 i) { multiply_add(overlap, conjugate(v(i)), a_v(rows[i])); });
    scratch.overlap.add(real_part(overlap), side - k);
    if (stays_to_the_end) record<P>(reflectors, k, side, reflector, v);
    __syncthreads();

    if (is_busy) {
      // Neither tau's square nor the overlap need be in range.
      const T tau = reflector.tau;
      const RealOf<T> correction =
          -real_part(times(conjugate(tau), times(scratch.overlap.total(), tau))) / 2;
      const auto w = [&](u32 i) {
        T sum = times(tau, a_v(rows[i]));
        multiply_add(sum, correction, v(i));
        return sum;
      };
      const T w_head = w(k);
      member.for_each(k, side, [&](u32 i) {
        const Row<T> factors{w(i), v(i)};
        T next = rows[i].entry;
        multiply_add(next, factors.entry, negated(conjugate(w_head)));
        multiply_add(next, factors.product, negated(conjugate(head)));
        if (i > k) {
          rows[i] = factors, member.x[i] = next;
        } else if (stays_to_the_end) {
          spectrum.diagonal()[k] = real_part(next);
          if (k > 0) spectrum.beside()[k - 1] = reflector.diagonal;
        }
      });
    }
    __syncthreads();
  }
}

// Subtracts x times each column's `weights` from the columns from `first` on, and gives every
// member the rows' products with the conjugate of `vector`. Each member has only a part of such a
// sum, so each collects the parts of some rows.
template <class P, class T>
TF_INLINE void update_and_sum_rows(const Member<P>& member, u32 first, u32 top, const T* weights,
                                   const T* vector) {
  constexpr u32 kInFlight = kIsComplex<T> ? 2 : 4;
  const u32 lane = threadIdx.x % 32, size = member.size, height = member.height;
  const u32 share = (height - top + size - 1) / size;
  for (u32 tile = (top & ~7u) + threadIdx.x / 32 * 8; tile < height; tile += 8 * member.kWarps) {
    const u32 row = tile + lane % 8;
    const bool is_live = row >= top && row < height;
    const T factor = is_live ? negated(member.x[row]) : T{};
    T sums[2] = {};
    for (u32 own = first + lane / 8; is_live && own < member.count; own += 4 * kInFlight) {
      T updated[kInFlight];
#pragma unroll
      for (u32 i = 0; i < kInFlight; ++i) {
        if (own + 4 * i < member.count) updated[i] = member.column(own + 4 * i)[row];
      }
#pragma unroll
      for (u32 i = 0; i < kInFlight; ++i) {
        if (own + 4 * i >= member.count) continue;
        multiply_add(updated[i], factor, weights[own + 4 * i]);
        multiply_add(sums[i % 2], updated[i], conjugate(vector[own + 4 * i]));
      }
#pragma unroll
      for (u32 i = 0; i < kInFlight; ++i) {
        if (own + 4 * i < member.count) member.column(own + 4 * i)[row] = updated[i];
      }
    }
    accumulate(sums[0], sums[1]);
    const T sum = lanes_sum<8, 32>(sums[0]);
    if (!is_live || lane >= 8) continue;
    if (size == 1) member.rows[row].product = sum;
    if (size == 1) continue;
    Packet* const parts = member.parts_for((row - top) / share, share);
    send(parts, (row - top) % share * size + member.number, sum, top);
  }
  if (size == 1) return;

  const u32 begin = min(top + member.number * share, height), count = min(share, height - begin);
  T* const received = &member.rows->product;
  receive<P::kThreads>(received, member.parts_for(member.number, share), 0, count * size, top);
  __syncthreads();
  for (u32 pair = threadIdx.x / 32 * 2; pair < count; pair += 2 * member.kWarps) {
    const u32 row = pair + lane / 16;
    T sum{};
    for (u32 i = lane % 16; row < count && i < size; i += 16) {
      accumulate(sum, received[row * size + i]);
    }
    sum = half_warp_sum(sum);
    if (row < count && lane % 16 == 0) member.share(begin + row, &Row<T>::product, sum, top);
  }
  __syncthreads();
}

// Step k clears column k below the diagonal with a reflector u, and then row k beyond the next
// entry with a reflector v. The second subtracts w v^H, where w = tau A v.
template <class P, class T>
TF_INLINE void bidiagonalise(const Job<T>& job, const Member<P>& member) {
  auto& scratch = member.scratch();
  const u32 height = member.height;
  const auto rows = member.rows;  // Between the steps their products hold w.
  T *const x = member.x, *const weights = member.for_columns, *const row = weights + member.count;
  const Columns<T> right_reflectors = job[job.matrix->reflectors[1]];
  const Spectrum spectrum = job.spectrum();
  member.for_each(0, height, [&](u32 i) { x[i] = member.home(i, 0); });
  __syncthreads();

  bool holds_column = member.number == 0;
  for (u32 k = 0, first = holds_column;; ++k) {
    member.update_and_multiply(first, k, [&](u32 own) { return Row<T>{negated(row[own])}; });
    const auto left = warp_has_any(member.count - first + 1) ? member.reflector() : Reflector<T>{};
    const T head = left.shifted(scratch.head);
    member.for_each(first, member.count, [&](u32 own) {
      T entry = member.column(own)[k], overlap = conjugate(member.product(first, own));
      multiply_add(overlap, left.shift, entry);
      const T weight = times(conjugate(left.tau), overlap);
      multiply_add(entry, negated(head), weight);
      weights[own] = weight, row[own] = entry;
    });
    if (threadIdx.x == 0) x[k] = head;
    __syncthreads();

    const bool is_last = k + 1 == member.width, holds_next = member.index_of(first) == k + 1;
    if (!is_last) {
      if (holds_next) {
        member.for_each(k, height, [&](u32 i) {
          T entry = member.column(first)[i];
          multiply_add(entry, negated(x[i]), weights[first]);
          member.share(i, &Row<T>::entry, entry, k);
        });
        ++first;
      }
      update_and_sum_rows(member, first, k, weights, row);
      member.gather(k, k);
    }
    // Only now has every member read the first column, since what it sent depends on that.
    if (holds_column) {
      record<P>(member.home, k, height, left, [&](u32 i) { return x[i]; });
      if (threadIdx.x == 0) spectrum.diagonal()[k] = left.diagonal;
      __syncthreads();
    }
    if (is_last) return;

    // Row k's product with its own conjugate is the squared norm of its tail.
    const T next = conjugate(rows[k].entry);
    const auto right = warp_has_any(height - k) ? Reflector<T>::of(next, real_part(rows[k].product))
                                                : Reflector<T>{};
    const T v_head = right.shifted(next);
    member.for_each(k + 1, height, [&](u32 i) {
      Row<T> own = rows[i];
      multiply_add(own.product, own.entry, v_head);
      const T w = times(right.tau, own.product);
      multiply_add(own.entry, w, negated(conjugate(v_head)));
      rows[i].product = w, x[i] = own.entry;
    });
    member.for_each(first, member.count, [&](u32 own) {
      right_reflectors(member.index_of(own), k + 1) = conjugate(row[own]);
    });
    holds_column = holds_next;
    if (holds_next && threadIdx.x == 0) {
      right_reflectors(k + 1, k + 1) = v_head, tau_of(right_reflectors, k + 1) = right.tau;
      spectrum.beside()[k] = right.diagonal;
    }
    __syncthreads();
  }
}

struct TeamSettings {
  u64 packets;  // For each matrix of the batch.
  u32 tasks, shared_bytes;
};

// A task is a member of a team. The launch keeps all its blocks resident, and tickets follow the
// teams' order, so the earliest team that lacks a member gets the next block that is free.
// A cluster is one team, and needs no ticket. `mail` starts at zero, and its first packet counts
// the tickets.
template <class P>
TF_INLINE void reduce_matrices(const Matrix* matrices, const Task* members,
                               typename P::Working* workspace, Packet* mail,
                               TeamSettings settings) {
  u32& ticket = Member<P>::scratch().ticket;
  for (const u32 batch = matrices->batch;;) {
    __syncthreads();
    if (threadIdx.x == 0) {
      ticket = P::kIsCluster ? blockIdx.x : atomicAdd(reinterpret_cast<u32*>(mail), 1u);
    }
    __syncthreads();
    const u32 copy = ticket / settings.tasks, task = ticket % settings.tasks;
    if (copy >= batch) return;
    const auto job =
        Job<typename P::Working>::numbered(task * batch + copy, matrices, members, workspace);
    const u32 size = min(job.matrix->team, gridDim.x);  // The card may be smaller than planned.
    if (job.index >= size) continue;
    Packet* const mailbox = mail + 1 + copy * settings.packets + job.matrix->mailbox;
    const Member<P> member(job, size, mailbox, settings.shared_bytes);
    if constexpr (P::kIsCluster) sync_cluster();
    __syncthreads();
    if constexpr (P::kKind == kEigh) tridiagonalise(job, member);
    if constexpr (P::kKind == kSvd) bidiagonalise(job, member);
    if constexpr (P::kIsCluster) return sync_cluster();  // Others may still send to this block.
  }
}

}  // namespace tenferro
