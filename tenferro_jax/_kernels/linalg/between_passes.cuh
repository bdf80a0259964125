// From the first pass to the second.
//
// After the first, a = Q R and R^H V = Y, where Y's columns are orthogonal. So the left singular
// vectors are L = Q V, and a^H L = Y.
#pragma once

#include "linalg/workspace.cuh"

namespace tenferro {

// Moves Y to the second pass and V to the first's vectors, the longest columns of Y first.
template <class P>
TF_INLINE void sort_columns(const Matrix* matrices, const Task* panels,
                            typename P::Wide* workspace) {
  using T = typename P::Wide;
  const auto job = Job<T>::numbered(blockIdx.x, matrices, panels, workspace);
  const Columns<T> rotated = job[job.matrix->triangle];
  const Columns<T> y = job[job.matrix->reflectors[1]], v = job[job.matrix->vectors[0]];
  const double* norms = job.scalars().squared_norms();
  const u32 side = rotated.rows, column = job.index * kPanel + half_warp();
  // Where Jacobi gave up the norms may be anything, and a rank must still be in range.
  const u32 rank = descending_rank(column, side, [&](u32 j) { return fmax(norms[j], 0.0); });
  if (rank == 0 && half_warp_lane() == 0) job.scalars().shift = 2 * sqrt(fmax(norms[column], 1.0));
  for (u32 row = half_warp_lane(); row < v.rows; row += kPanel) {
    if (row < side) y(row, rank) = rotated(row, column);
    v(row, rank) = row < side ? rotated(side + row, column) : T{};
  }
}

// For eigh. Singular vectors mix the eigenvectors of values w and -w. The shifted matrix is
// positive definite, so its singular vectors are the eigenvectors; and (a + shift) L = Y + shift L
// is so near to orthogonal that a few more rotations find them.
template <class P>
TF_INLINE void shift_columns(const Matrix* matrices, const Task* panels,
                             typename P::Wide* workspace) {
  using T = typename P::Wide;
  const auto job = Job<T>::numbered(blockIdx.x, matrices, panels, workspace);
  const Columns<T> y = job[job.matrix->reflectors[1]].panel(job.index);
  const Columns<T> left = job[job.matrix->vectors[0]].panel(job.index);
  const double shift = job.scalars().shift;
  for_each_entry(y.rows, [&](u32 row, u32 j) {
    if (job.index * kPanel + j < job.matrix->columns) multiply_add(y(row, j), shift, left(row, j));
  });
}

}  // namespace tenferro
