// Brings a group's matrices into the workspace. The list of buffers starts with the matrices and
// ends with what the kernel writes.
#pragma once

#include "core/buffer_list.cuh"
#include "linalg/workspace.cuh"

namespace tenferro {

constexpr u32 kExponentBias = 1023, kNotFinite = 2047;

TF_INLINE u32 exponent_of(double x) { return from_bits<u64>(x) >> 52 & kNotFinite; }
template <class Real>
TF_INLINE u32 exponent_of(Complex<Real> x) {
  return max(exponent_of(x.re), exponent_of(x.im));
}
TF_INLINE double with_exponent(u32 exponent) { return from_bits<double>(u64{exponent} << 52); }

// An entry of the job's panel of the matrix that is to be factored, and zero in the padding.
template <class P, class T>
TF_INLINE auto source_entry(const Job<T>& job, const typename P::Buffers& buffers, u32 row, u32 j) {
  using Double = decltype(with_precision<double>(T{}));  // Which can hold any scale.
  const u64 rows = job.matrix->rows, columns = job.matrix->columns, column = job.index * kPanel + j;
  const auto* source = buffers.template at<const typename P::Element>(job.matrix->source) +
                       job.copy * rows * columns;
  // Without a branch, so that several loads can be in flight.
  const bool exists = row < rows && column < columns;
  const auto entry = [&](bool of_adjoint) {
    const auto x = convert<Double>(
        source[exists * (of_adjoint ? column * rows + row : row * columns + column)]);
    return !exists ? Double{} : of_adjoint ? conjugate(x) : x;
  };
  if constexpr (P::kKind == kEigh) {
    Double mean = times(0.5, entry(false));
    multiply_add(mean, 0.5, entry(true));
    return mean;
  } else {
    return entry(job.matrix->is_adjoint);
  }
}

// Finds each matrix's largest exponent.
template <class P>
TF_INLINE void measure_matrices(const Matrix* matrices, const Task* panels,
                                const typename P::Buffers& buffers) {
  const auto job = Job<typename P::Working>::numbered(blockIdx.x, matrices, panels, nullptr);
  u32 exponent = 0;
  const auto exponent_at = [&](u32 row, u32 j) {
    return exponent_of(source_entry<P>(job, buffers, row, j));
  };
  copy_entries(job.matrix->rows, exponent_at,
               [&](u32, u32, u32 x) { exponent = max(exponent, x); });
  exponent = half_warp_max(exponent);
  u32* exponents = static_cast<u32*>(buffers.buffers[P::kBuffers - 1]);
  if (half_warp_lane() == 0) atomicMax(exponents + job.matrix_number(), exponent);
}

// By a power of two, which rounds nothing. A matrix that is not finite becomes zero, so that
// nothing iterates on it, and its scale becomes NaN.
struct Scaling {
  u32 largest_exponent;

  TF_INLINE bool is_finite() const { return largest_exponent != kNotFinite; }
  TF_INLINE u32 exponent() const { return min(max(largest_exponent, 1u), 2 * kExponentBias - 1); }
  TF_INLINE double scale() const {
    return is_finite() ? with_exponent(exponent()) : not_a_number();
  }

  template <class T>
  TF_INLINE T applied(T x) const {
    return is_finite() ? times(with_exponent(2 * kExponentBias - exponent()), x) : T{};
  }
};

template <class P>
TF_INLINE void load_matrices(const Matrix* matrices, const Task* panels, const u32* exponents,
                             const typename P::Buffers& buffers) {
  using T = typename P::Working;
  T* workspace = static_cast<T*>(buffers.buffers[P::kBuffers - 1]);
  const auto job = Job<T>::numbered(blockIdx.x, matrices, panels, workspace);
  const Scaling scaling{exponents[job.matrix_number()]};
  if (job.index == 0 && threadIdx.x == 0) job.scale() = scaling.scale();

  const Columns<T> panel = job[job.matrix->loaded].panel(job.index);
  fill(panel, [&](u32 row, u32 j) {
    return convert<T>(scaling.applied(source_entry<P>(job, buffers, row, j)));
  });
  if constexpr (P::kKind != kQr) {
    const Columns<T> right = job[job.matrix->reflectors[1]].panel(job.index);
    for_each_entry(right.rows + kPanel, [&](u32 row, u32 j) { right(row, j) = {}; });
    if (job.index == 0 && threadIdx.x == 0) job.spectrum().beside()[job.matrix->columns - 1] = 0;
  }
}

}  // namespace tenferro
