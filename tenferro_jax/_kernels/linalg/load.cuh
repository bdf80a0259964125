// Brings a group's matrices into the workspace. The list of buffers starts with the matrices and
// ends with what the kernel writes.
#pragma once

#include "core/buffer_list.cuh"
#include "linalg/workspace.cuh"

namespace tenferro {

constexpr u32 kExponentBias = 1023, kNotFinite = 2047;

TF_INLINE u32 exponent_of(double x) { return from_bits<u64>(x) >> 52 & kNotFinite; }
TF_INLINE u32 exponent_of(Complex<double> x) { return max(exponent_of(x.re), exponent_of(x.im)); }
TF_INLINE double with_exponent(u32 exponent) { return from_bits<double>(u64{exponent} << 52); }

// An entry of the job's panel of the matrix that is to be factored, and zero in the padding.
template <class P, class T>
TF_INLINE T source_entry(const Job<T>& job, const typename P::Buffers& buffers, u32 row, u32 j) {
  const u64 rows = job.matrix->rows, columns = job.matrix->columns, column = job.index * kPanel + j;
  if (row >= rows || column >= columns) return {};
  const auto* source = buffers.template at<const typename P::Element>(job.matrix->source) +
                       job.copy * rows * columns;
  const auto plain = [&] { return convert<T>(source[row * columns + column]); };
  const auto adjoint = [&] { return conjugate(convert<T>(source[column * rows + row])); };
  if constexpr (P::kKind == kEigh) {
    T mean = times(0.5, plain());
    multiply_add(mean, 0.5, adjoint());
    return mean;
  } else {
    return job.matrix->is_adjoint ? adjoint() : plain();
  }
}

// Finds each matrix's largest exponent.
template <class P>
TF_INLINE void measure_matrices(const Matrix* matrices, const Task* panels,
                                const typename P::Buffers& buffers) {
  const auto job = Job<typename P::Wide>::numbered(blockIdx.x, matrices, panels, nullptr);
  u32 exponent = 0;
  for_each_entry(job.matrix->rows, [&](u32 row, u32 j) {
    exponent = max(exponent, exponent_of(source_entry<P>(job, buffers, row, j)));
  });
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
  using T = typename P::Wide;
  T* workspace = static_cast<T*>(buffers.buffers[P::kBuffers - 1]);
  const auto job = Job<T>::numbered(blockIdx.x, matrices, panels, workspace);
  const Scaling scaling{exponents[job.matrix_number()]};
  if (job.index == 0 && threadIdx.x == 0) job.scale() = scaling.scale();

  const Columns<T> panel = job[job.matrix->loaded].panel(job.index);
  for_each_entry(panel.rows, [&](u32 row, u32 j) {
    panel(row, j) = scaling.applied(source_entry<P>(job, buffers, row, j));
  });
  if constexpr (P::kKind != kQr) {
    const Columns<T> right = job[job.matrix->reflectors[1]].panel(job.index);
    for_each_entry(right.rows + kPanel, [&](u32 row, u32 j) { right(row, j) = {}; });
    if (job.index == 0 && threadIdx.x == 0) job.spectrum().beside()[job.matrix->columns - 1] = 0;
  }
}

}  // namespace tenferro
