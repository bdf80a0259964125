// Writes the factors: in order, row-major, at their own scale and precision, and with the signs of
// _ops/linalg/conventions.py.
#pragma once

#include "core/buffer_list.cuh"
#include "linalg/workspace.cuh"

namespace tenferro {

constexpr double kPivotShare = 0.9;

// What becomes of a column of the panel. `left` and `right` multiply its two vectors.
template <class T>
struct StoredColumn {
  T left, right;
  u32 pivot;
};

// The first entry with kPivotShare of the largest magnitude. For a half-warp.
template <class T>
TF_INLINE u32 pivot_of(const T* column, u32 rows) {
  double largest = 0, first = rows - 1;
  for (u32 row = half_warp_lane(); row < rows; row += kPanel) {
    largest = fmax(largest, double(squared_magnitude(column[row])));
  }
  const double least = kPivotShare * kPivotShare * half_warp_max(largest);
  for (u32 row = half_warp_lane(); row < rows; row += kPanel) {
    if (squared_magnitude(column[row]) >= least) first = fmin(first, double(row));
  }
  return half_warp_min(first);
}

// What multiplies the row of R with this diagonal entry, and its column of Q.
template <class P>
TF_INLINE double row_sign(double diagonal) {
  return P::kKeepsSigns ? 1 : copysign(1.0, diagonal);
}

// A job's share of the results: those that belong to its panel's columns.
template <class P, class T = typename P::Working>
struct Results {
  using Element = typename P::Element;

  const Job<T>& job;
  const typename P::Buffers& buffers;
  const u32 side = min(job.matrix->rows, job.matrix->columns), top = job.index * kPanel;
  const double scale = job.scale(), one = scale / scale;  // Both may be NaN.
  // A half-warp beyond the last column repeats it, since the warp shuffles together.
  const u32 kept = job.matrix->kept, column = min(top + half_warp(), kept - 1);
  StoredColumn<T>* const stored = reinterpret_cast<StoredColumn<T>*>(shared_memory());

  template <class Stored>
  TF_INLINE Stored* result(u32 position, u64 size) const {
    return buffers.template at<Stored>(job.matrix->results[position]) + job.copy * size;
  }

  TF_INLINE void share(StoredColumn<T> own) const {
    if (half_warp_lane() == 0) stored[half_warp()] = own;
    __syncthreads();
  }

  TF_INLINE void store_value(u32 position) const {
    const Spectrum spectrum = job.spectrum();
    if (const u32 rank = top + threadIdx.x; threadIdx.x < kPanel && rank < side) {
      const double value = spectrum.values()[spectrum.sorted()[rank]];
      result<typename P::Real>(position, side)[rank] = value * scale;
    }
  }

  // Both of a value's vectors turn so that the first one's pivot is positive.
  TF_INLINE void share_phase(Columns<T> vectors, u32 rows) const {
    const u32 pivot = pivot_of(vectors.column(column), rows);
    const T phase = times(one, conjugate(polar(vectors(pivot, column)).phase));
    share({phase, phase, pivot});
  }

  TF_INLINE void store_left(u32 position, Columns<T> vectors, u32 rows) const {
    Element* out = result<Element>(position, u64{rows} * kept);
    copy_entries(rows, vectors.panel(job.index), [&](u32 row, u32 j, T x) {
      if (top + j >= kept) return;
      x = times(stored[j].left, x);
      if (row == stored[j].pivot) x = convert<T>(convert<double>(x));
      out[u64{row} * kept + top + j] = convert<Element>(x);
    });
  }

  // The rows of vh or r, from the columns of their adjoint.
  TF_INLINE void store_right(u32 position, Columns<T> adjoint, u32 length) const {
    Element* out = result<Element>(position, u64{length} * kept);
    copy_entries(length, adjoint.panel(job.index), [&](u32 row, u32 j, T x) {
      if (top + j >= kept) return;
      out[u64{top + j} * length + row] = convert<Element>(conjugate(times(stored[j].right, x)));
    });
  }

  TF_INLINE void store_qr() const {
    const Matrix& matrix = *job.matrix;
    const Columns<T> r = job[matrix.triangle];
    const double sign = row_sign<P>(convert<double>(r(column, column)));
    share({convert<T>(one * sign), convert<T>(scale * sign), ~0u});
    store_left(0, job[matrix.vectors[0]], matrix.rows);
    store_right(1, r, matrix.columns);
  }

  TF_INLINE void store_svd() const {
    const Matrix& matrix = *job.matrix;
    const bool swaps = matrix.is_adjoint;
    const Columns<T> u = job[matrix.vectors[swaps]], v = job[matrix.vectors[!swaps]];
    const u32 u_rows = swaps ? matrix.columns : matrix.rows;
    share_phase(u, u_rows);
    store_left(0, u, u_rows);
    store_right(2, v, swaps ? matrix.rows : matrix.columns);
  }

  TF_INLINE void store_eigh() const {
    const Columns<T> v = job[job.matrix->vectors[1]];
    share_phase(v, side);
    store_left(1, v, side);
  }
};

template <class P>
TF_INLINE void store_factors(const Matrix* matrices, const Task* panels,
                             typename P::Working* workspace, const typename P::Buffers& buffers) {
  using T = typename P::Working;
  static_assert(kPanel * sizeof(StoredColumn<T>) <= P::kScratchBytes);
  const auto job = Job<T>::numbered(blockIdx.x, matrices, panels, workspace);
  const Results<P> results{job, buffers};
  if constexpr (P::kKind != kQr) results.store_value(P::kKind == kSvd);
  if (results.top >= results.kept) return;
  if constexpr (P::kKind == kQr) results.store_qr();
  if constexpr (P::kKind == kSvd) results.store_svd();
  if constexpr (P::kKind == kEigh) results.store_eigh();
}

}  // namespace tenferro
