// Block one-sided Jacobi on many matrices in one launch, until each has converged.
//
// In step s of a sweep, the panels whose numbers sum to s, modulo their count, form pairs. A block
// draws tickets, each for one pair in one step. Tickets follow the steps' order, so a block waits
// only for blocks that are running, and the result does not depend on which block drew which.
#pragma once

#include "linalg/rotations.cuh"

namespace tenferro {

constexpr u32 kMostSweeps = 100, kFinished = 1u << 31;

struct MatrixProgress {
  u32 visits;         // That are complete, or kFinished.
  u32 last_rotation;  // The number of steps up to the last in which anything turned.
};

// It starts at zero.
struct GroupProgress {
  u64 tickets;
  u32 finished, unused;

  TF_INLINE MatrixProgress& of(u32 matrix) {
    return reinterpret_cast<MatrixProgress*>(this + 1)[matrix];
  }
};

struct JacobiSettings {
  double tolerance;
  u32 pass, unused;  // Pass 1 turns no product of rotations.
};

template <class T>
struct Visit {
  Job<T> job;
  u32 step;
  bool exists;
};

// For one thread. It returns when the visit's panels are ready, or every matrix has finished.
template <class T>
TF_INLINE Visit<T> next_visit(const Matrix* matrices, const Task* pairs, T* workspace,
                              GroupProgress* group) {
  const Totals& totals = matrices->totals;
  do {
    const u64 ticket = atomicAdd(&group->tickets, u64{1});
    const auto job = Job<T>::numbered(ticket % totals.pairs, matrices, pairs, workspace);
    const u32 step = ticket / totals.pairs, panels = job.matrix->panels;
    MatrixProgress& progress = group->of(job.matrix_number());
    acquire_wait(&progress.visits, step * (panels / 2));

    // Another visit of this step may already have raised last_rotation, but only if it too found
    // that the matrix has not converged.
    const bool has_converged = step >= atomicAdd(&progress.last_rotation, 0u) + panels;
    if (!has_converged && step < kMostSweeps * panels) return {job, step, true};
    if (atomicMax(&progress.visits, kFinished) < kFinished) {
      if (!has_converged) job.scalars().scale = not_a_number();
      atomicAdd(&group->finished, 1u);
    }
  } while (atomicAdd(&group->finished, 0u) < totals.matrices);
  return {};
}

struct Pair {
  u32 first, second;
};

// Pair number `index` of a step. Two members that would each meet itself meet each other.
TF_INLINE Pair pair_in_step(u32 members, u32 step, u32 index) {
  const u32 up = (step / 2 + 1 + index) % members;
  u32 down = ((step + 1) / 2 + members - 1 - index) % members;
  if (down == up) down = step / 2;
  return {min(down, up), max(down, up)};
}

template <class P>
TF_INLINE void block_jacobi(const Matrix* matrices, const Task* pairs, typename P::Wide* workspace,
                            GroupProgress* group, JacobiSettings settings) {
  using T = typename P::Wide;
  struct Shared {
    PairScratch<T> scratch;
    Visit<T> visit;
  };
  static_assert(sizeof(Shared) <= P::kScratchBytes);
  auto& [scratch, visit] = *reinterpret_cast<Shared*>(shared_memory());

  for (;;) {
    if (threadIdx.x == 0) visit = next_visit(matrices, pairs, workspace, group);
    __syncthreads();
    if (!visit.exists) return;
    const Job<T>& job = visit.job;
    const Matrix& matrix = *job.matrix;
    const u32 step = visit.step % matrix.panels;
    const Columns<T> columns = job[settings.pass == 0 ? matrix.triangle : matrix.reflectors[1]];
    const auto [first, second] = pair_in_step(matrix.panels, step, job.index);
    const PanelPair<T> pair{columns, first, second};
    const bool within_panels = step < 2;  // Every panel is in a pair in one of these steps.

    const bool rotates = pair.measure(scratch, within_panels, settings.tolerance);
    if (rotates) {
      // Aiming below the tolerance keeps rounding from bringing a pair back over it.
      const u32 rows = settings.pass == 0 ? 2 * columns.rows : columns.rows;
      pair.rotate(scratch, within_panels, settings.tolerance / 4, rows);
    } else if (const u32 j = threadIdx.x; j < kPair) {
      job.scalars().squared_norms()[pair.column(j)] = convert<double>(scratch.gram[j][j]);
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      MatrixProgress& progress = group->of(job.matrix_number());
      if (rotates) atomicMax(&progress.last_rotation, visit.step + 1);
      release_increment(&progress.visits);
    }
  }
}

}  // namespace tenferro
