// Where a group's matrices lie while they are decomposed. Mirrors _plan/linalg/workspace.py.
//
// They are in double precision, column-major, scaled so that the largest entry is near 1, and
// padded with zeros to whole panels of 16 columns and tiles of 16 rows. A block of 256 threads
// works on a panel: a half-warp for each column, or a thread for each entry of a 16x16 matrix.
#pragma once

#include "linalg/arithmetic.cuh"

namespace tenferro {

constexpr u32 kPanel = 16, kPanelThreads = kPanel * kPanel, kPanelWarps = kPanelThreads / 32;

enum Kind : u32 { kSvd, kQr, kEigh };

struct Region {
  u64 offset;
  u32 pitch, rows;
};

// Of a whole launch, with the batch.
struct Totals {
  u32 matrices, pairs;
};

// An SVD has two passes: the QR of the matrix, and the QR of the triangle once Jacobi rotations
// have made its columns orthogonal.
struct Matrix {
  u64 batch_stride, scalars;
  u64 source, results[3];  // Addresses in the list of buffers.
  u32 batch;
  u32 rows, columns;  // Without the padding. The SVD of a wide matrix is that of its adjoint.
  u32 is_adjoint, panels, unused;
  Totals totals;
  Region reflectors[2];  // What a pass factors in place. Each panel's T lies under its last row.
  Region vectors[2];     // What a pass's Q is applied to.
  Region triangle;       // R^H. Under its last row lies the product of the rotations.
};

struct Scalars {
  double scale;  // NaN if the results are to be.
  double shift;  // For eigh: more than any eigenvalue's magnitude.

  // Of the columns, once Jacobi rotations have converged.
  TF_INLINE double* squared_norms() { return reinterpret_cast<double*>(this + 1); }
};

// A panel, or a pair of panels, of a matrix. It is done for each matrix of the batch.
struct Task {
  u32 matrix, index;
};

template <class T>
struct Columns {
  T* data;
  u32 pitch, rows;

  TF_INLINE T* column(u32 j) const { return data + j * pitch; }
  TF_INLINE T& operator()(u32 row, u32 j) const { return column(j)[row]; }
  TF_INLINE Columns panel(u32 index) const { return {column(index * kPanel), pitch, rows}; }
};

// One task for one matrix of the batch.
template <class T>
struct Job {
  const Matrix* matrix;
  T* memory;
  u32 position, copy, index;  // Of the matrix in the group, in its batch, and of the task.

  static TF_INLINE Job numbered(u32 number, const Matrix* matrices, const Task* tasks,
                                T* workspace) {
    const u32 copy = number % matrices->batch;
    const Task task = tasks[number / matrices->batch];
    return {matrices + task.matrix, workspace + copy * matrices->batch_stride, task.matrix, copy,
            task.index};
  }

  TF_INLINE Columns<T> operator[](Region region) const {
    return {memory + region.offset, region.pitch, region.rows};
  }

  TF_INLINE Scalars& scalars() const {
    return *reinterpret_cast<Scalars*>(memory + matrix->scalars);
  }

  // Among all the matrices of the launch.
  TF_INLINE u32 matrix_number() const { return position * matrix->batch + copy; }
};

TF_INLINE u32 half_warp() { return threadIdx.x / kPanel; }
TF_INLINE u32 half_warp_lane() { return threadIdx.x % kPanel; }

// Visits a panel's entries. A warp takes 8 rows of 4 columns, which is whole sectors whether the
// other side of a copy is row-major or column-major.
template <class Visit>
TF_INLINE void for_each_entry(u32 rows, Visit visit) {
  const u32 column = threadIdx.x / 8 % kPanel;
#pragma unroll 2
  for (u32 row = threadIdx.x % 8 + threadIdx.x / 128 * 8; row < rows; row += kPanel) {
    visit(row, column);
  }
}

// Where `own` goes when `count` keys are sorted stably, the largest first. For a half-warp.
template <class Key>
TF_INLINE u32 descending_rank(u32 own, u32 count, Key key) {
  const double own_key = key(own);
  double before = 0;
  for (u32 other = half_warp_lane(); other < count; other += kPanel) {
    before += other < own ? key(other) >= own_key : key(other) > own_key;
  }
  return half_warp_sum(before);
}

}  // namespace tenferro
