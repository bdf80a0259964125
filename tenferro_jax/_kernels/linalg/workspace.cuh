// Where a group's matrices lie while they are decomposed. Mirrors _plan/linalg/workspace.py.
//
// They are column-major, scaled so that the largest entry is near 1, and padded with zeros to whole
// panels of 16 columns and tiles of 16 rows. A block of 256 threads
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

struct Matrix {
  u64 batch_stride, scale, mailbox;
  u64 source, results[3];  // Addresses in the list of buffers.
  u32 batch;
  u32 rows, columns;  // Without the padding. The SVD of a wide matrix is that of its adjoint.
  u32 is_adjoint, panels;
  u32 is_tall;  // Then an SVD starts with a QR, and reduces only R.
  u32 team;     // The blocks that reduce it.
  u32 kept;     // The values that get vectors.
  // Reflectors take the place of what they factor, and each panel's T lies under its last row.
  Region loaded, triangle;  // A QR's. The triangle is R^H, or ahead of an SVD it is R.
  Region reflectors[2];     // A reduction's, on the left and on the right. It reduces the first.
  Region vectors[2];        // What they are applied to. eigh has only those on the right.
  Region spectrum;
};

// A panel of a matrix, or a member of its team. It is done for each matrix of the batch.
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

template <class T>
TF_INLINE T& tau_of(Columns<T> reflectors, u32 j) {
  return reflectors(reflectors.rows + j % kPanel, j);
}

// A tridiagonal or bidiagonal matrix, and all that divide.cuh needs to solve it, always in double
// precision. Each list has an entry for each column, and what describes a node lies at its first.
struct Spectrum {
  static constexpr u32 kLists = 19;

  double* data;
  u32 pitch, order;
  u32 side, kept;  // Of the matrix's own values, and of those that get vectors.

  TF_INLINE double* list(u32 number) const { return data + number * pitch; }
  TF_INLINE u32* indices(u32 number) const { return reinterpret_cast<u32*>(list(number)); }

  TF_INLINE double* diagonal() const { return list(0); }
  TF_INLINE double* beside() const { return list(1); }  // Its last entry is zero.
  TF_INLINE double* values() const { return list(2); }
  TF_INLINE u32* sorted() const { return indices(3); }  // The column that has each rank.

  // A merge reads the children's vectors, and their outer rows, from the other parity of depth.
  TF_INLINE double* first_row(u32 parity) const { return list(4 + parity); }
  TF_INLINE double* last_row(u32 parity) const { return list(6 + parity); }
  TF_INLINE Columns<double> vectors(bool are_left, u32 parity) const {
    const u64 square = u64{pitch} * (pitch - kPanel);
    return {list(kLists) + (2 * are_left + parity) * square, pitch, order};
  }

  TF_INLINE u32* places() const { return indices(8); }
  TF_INLINE double* poles() const { return list(9); }
  TF_INLINE double* z() const { return list(10); }
  TF_INLINE double* exact_z() const { return list(11); }
  TF_INLINE u32* origins() const { return indices(12); }
  TF_INLINE double* offsets() const { return list(13); }

  TF_INLINE u32* counts() const { return indices(14); }  // Of a node's poles.
  TF_INLINE double* units() const { return list(15); }
  TF_INLINE double* squared_norms() const { return list(16); }  // Of z.
  TF_INLINE double* cosines() const { return list(17); }        // Of the null vectors' rotation.
  TF_INLINE double* sines() const { return list(18); }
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

  // NaN if the results are to be.
  TF_INLINE double& scale() const { return *reinterpret_cast<double*>(memory + matrix->scale); }

  TF_INLINE Spectrum spectrum() const {
    const Region region = matrix->spectrum;
    return {reinterpret_cast<double*>(memory + region.offset), region.pitch, region.rows,
            matrix->columns, matrix->kept};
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

// Likewise `store(row, column, load(row, column))`. Several loads go ahead of the stores, which
// might alias them.
template <class Load, class Store>
TF_INLINE void copy_entries(u32 rows, Load load, Store store) {
  const auto value = [&](u32 row, u32 j) { return load(row, j); };  // Not a reference.
  using T = decltype(value(0, 0));
  constexpr u32 kInFlight = sizeof(T) > 8 ? 4 : 8;
  const u32 column = threadIdx.x / 8 % kPanel;
#pragma unroll 1
  for (u32 row = threadIdx.x % 8 + threadIdx.x / 128 * 8; row < rows; row += kInFlight * kPanel) {
    T entries[kInFlight];
#pragma unroll
    for (u32 i = 0; i < kInFlight; ++i) {
      entries[i] = value(row + (row + i * kPanel < rows) * i * kPanel, column);
    }
#pragma unroll
    for (u32 i = 0; i < kInFlight; ++i) {
      if (row + i * kPanel < rows) store(row + i * kPanel, column, entries[i]);
    }
  }
}

// The same into a panel.
template <class T, class Load>
TF_INLINE void fill(Columns<T> panel, Load load) {
  copy_entries(panel.rows, load, [&](u32 row, u32 j, T x) { panel(row, j) = x; });
}

// Where `own` goes when `count` keys are sorted stably, the largest first. For a half-warp.
template <class Key>
TF_INLINE u32 descending_rank(u32 own, u32 count, Key key) {
  const auto own_key = key(own);
  double before = 0;
  for (u32 other = half_warp_lane(); other < count; other += kPanel) {
    before += other < own ? key(other) >= own_key : key(other) > own_key;
  }
  return half_warp_sum(before);
}

}  // namespace tenferro
