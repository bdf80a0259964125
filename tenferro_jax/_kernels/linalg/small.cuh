// A whole decomposition of a matrix of up to 32x32, by one warp in shared memory.
//
// A QR is Householder's. An SVD rotates the columns of that QR's R^H until they are orthogonal, and
// a second QR makes them orthonormal. eigh ends with more rotations instead, on a shifted matrix.
// A lane owns a column, except during the rotations, where two lanes share a pair of columns.
#pragma once

#include "linalg/householder.cuh"
#include "linalg/load.cuh"
#include "linalg/rotations.cuh"
#include "linalg/store.cuh"

namespace tenferro {

constexpr u32 kWarp = 32;

// y += factor x, from row `first` on. The loads go ahead of the stores, which might alias them.
template <class T>
TF_INLINE void add_multiple(T* y, T factor, const T* x, u32 first, u32 rows) {
  constexpr u32 kInFlight = 4;
  for (; first < rows; first += kInFlight) {
    T sums[kInFlight];
#pragma unroll
    for (u32 i = 0, row = first; i < kInFlight; ++i, ++row) {
      if (row < rows) sums[i] = y[row], multiply_add(sums[i], factor, x[row]);
    }
#pragma unroll
    for (u32 i = 0, row = first; i < kInFlight; ++i, ++row) {
      if (row < rows) y[row] = sums[i];
    }
  }
}

// Applies the reflector of column `x`, which starts in row k, or its adjoint, to column `y`.
template <bool Adjoint, class T>
TF_INLINE void reflect_column(Reflector<T> reflector, const T* x, T* y, u32 k, u32 rows) {
  T product = times(reflector.shift, y[k]);
#pragma unroll 4
  for (u32 row = k; row < rows; ++row) multiply_add(product, conjugate(x[row]), y[row]);
  const T factor = negated(times(conjugate_if<Adjoint>(reflector.tau), product));
  add_multiple(y, factor, x, k, rows);
  multiply_add(y[k], reflector.shift, factor);
}

template <class T>
TF_INLINE double squared_norm(const T* x, u32 first, u32 rows) {
  double sum = 0;
#pragma unroll 4
  for (u32 row = first; row < rows; ++row) sum += squared_magnitude(x[row]);
  return sum;
}

// A QR in place. R lies above the diagonal of `a`, and its diagonal in the reflectors.
template <class T>
struct SmallQr {
  Columns<T> a;
  u32 columns;
  Reflector<T>* reflectors;

  TF_INLINE u32 side() const { return min(a.rows, columns); }

  TF_INLINE void factor() const {
    const u32 lane = threadIdx.x;
    for (u32 k = 0; k < side(); ++k) {
      const auto reflector = Reflector<T>::of(a(k, k), squared_norm(a.column(k), k + 1, a.rows));
      if (lane == k) reflectors[k] = reflector;
      if (lane > k && lane < columns) {
        reflect_column<true>(reflector, a.column(k), a.column(lane), k, a.rows);
      }
      __syncthreads();
    }
  }

  TF_INLINE T r(u32 row, u32 j) const {
    return row < j ? a(row, j) : convert<T>(row == j ? reflectors[j].diagonal : 0);
  }

  TF_INLINE void apply_q(T* y) const {
    for (u32 k = side(); k-- > 0;) reflect_column<false>(reflectors[k], a.column(k), y, k, a.rows);
  }
};

template <class T>
TF_INLINE void set_unit_vector(T* x, u32 index, u32 rows) {
  for (u32 row = 0; row < rows; ++row) x[row] = convert<T>(row == index);
}

// Adds the value of the same lane in the other half-warp.
template <class T>
TF_INLINE T with_partner(T x) {
  accumulate(x, shuffle(x, threadIdx.x ^ 16));
  return x;
}

// Rotates the columns of the square `y` until they are orthogonal, and the first `turned_rows` rows
// of `turned` with them. It returns false if they do not converge.
template <class T>
TF_INLINE bool orthogonalise(Columns<T> y, Columns<T> turned, u32 turned_rows, double tolerance) {
  const u32 side = y.rows, half = half_warp();
  const bool has_pair = half_warp_lane() < side / 2;

  for (u32 step = 0, quiet = 0; quiet < side; ++step) {
    if (step == kMostSweeps * side) return false;
    const Pair pair = pair_in_step(side, step % side, has_pair ? half_warp_lane() : 0);
    double a = 0, b = 0;
    T g{};
#pragma unroll 4
    for (u32 row = half; has_pair && row < side; row += 2) {
      const T first = y(row, pair.first), second = y(row, pair.second);
      a += squared_magnitude(first), b += squared_magnitude(second);
      multiply_add(g, conjugate(first), second);
    }
    a = with_partner(a), b = with_partner(b), g = with_partner(g);

    const bool rotates = needs_rotation(a, b, squared_magnitude(g), tolerance);
    if (rotates) {
      const auto rotation = Rotation<T>::of(a, b, g, tolerance);
      // The longer column goes first, which hastens convergence.
      const Pair to = a < b ? Pair{pair.second, pair.first} : pair;
      const auto rotate = [&](Columns<T> x, u32 rows) {
#pragma unroll 4
        for (u32 row = half; row < rows; row += 2) {
          T first = x(row, pair.first), second = x(row, pair.second);
          rotation.apply(first, second);
          x(row, to.first) = first, x(row, to.second) = second;
        }
      };
      rotate(y, side), rotate(turned, turned_rows);
    }
    quiet = __syncthreads_or(rotates) ? 0 : quiet + 1;
  }
  return true;
}

// Where this lane's key goes when the first `count` lanes' are sorted stably, the largest first.
TF_INLINE u32 rank_in_warp(double key, u32 count) {
  u32 before = 0;
  for (u32 other = 0; other < count; ++other) {
    const double others = shuffle(key, other);
    before += other < threadIdx.x ? others >= key : others > key;
  }
  return before;
}

template <class P, class T = typename P::Working>
struct SmallMatrix {
  using Element = typename P::Element;

  const Job<T>& job;
  const typename P::Buffers& buffers;

  static constexpr double kTolerance = 1.0 / (u64{1} << P::kToleranceBits);
  const u32 rows = job.matrix->rows, columns = job.matrix->columns, side = min(rows, columns);
  const u32 pitch = max(rows, columns) | 1;  // So that the lanes' columns are in different banks.
  const u32 lane = threadIdx.x;
  const bool has_vector = lane < side;
  Reflector<T>* const reflectors = reinterpret_cast<Reflector<T>*>(shared_memory());
  const Columns<T> a = square(0, rows), left = square(1, rows), y = square(2, side);
  double scale = 0;  // NaN if the results are to be.

  TF_INLINE Columns<T> square(u32 number, u32 height) const {
    return {reinterpret_cast<T*>(reflectors + kWarp) + number * pitch * pitch, pitch, height};
  }

  template <class Stored>
  TF_INLINE Stored* result(u32 position, u32 size) const {
    return buffers.template at<Stored>(job.matrix->results[position]) + u64{job.copy} * size;
  }

  TF_INLINE void load() {
    u32 exponent = 0;
    for (u32 row = 0; lane < columns && row < rows; ++row) {
      a(row, lane) = source_entry<P>(job, buffers, row, lane);
      exponent = max(exponent, exponent_of(a(row, lane)));
    }
    const double in_half = half_warp_max(exponent);
    const Scaling scaling{u32(fmax(in_half, shuffle(in_half, lane ^ 16)))};
    for (u32 row = 0; lane < columns && row < rows; ++row) {
      a(row, lane) = scaling.applied(a(row, lane));
    }
    scale = scaling.scale();
    __syncthreads();
  }

  TF_INLINE void start_from_triangle(SmallQr<T> qr) const {
    for (u32 row = 0; has_vector && row < side; ++row) y(row, lane) = conjugate(qr.r(lane, row));
  }

  // The lengths of the orthogonal columns.
  TF_INLINE void find_singular_values(SmallQr<T> qr) {
    start_from_triangle(qr);
    __syncthreads();
    if (!orthogonalise(y, y, 0, kTolerance)) scale = not_a_number();
    const double square = squared_length();
    const u32 rank = rank_in_warp(square, side);
    if (has_vector) result<typename P::Real>(1, side)[rank] = sqrt(square) * scale;
  }

  // Makes `left` the left singular vectors and `y` equal a^H left, the longest columns first.
  TF_INLINE void find_left_vectors(SmallQr<T> qr) {
    start_from_triangle(qr);
    if (has_vector) set_unit_vector(left.column(lane), lane, rows);
    __syncthreads();
    if (!orthogonalise(y, left, side, kTolerance)) scale = not_a_number();

    const u32 rank = rank_in_warp(squared_length(), side);
    for (u32 row = 0; row < side; ++row) {
      const T of_y = has_vector ? y(row, lane) : T{}, of_left = has_vector ? left(row, lane) : T{};
      __syncthreads();
      if (has_vector) y(row, rank) = of_y, left(row, rank) = of_left;
    }
    __syncthreads();
    if (has_vector) qr.apply_q(left.column(lane));
    __syncthreads();
  }

  // Of this lane's column of y. It is never NaN, so that a rank is in range.
  TF_INLINE double squared_length() const {
    return has_vector ? fmax(squared_norm(y.column(lane), 0, side), 0.0) : 0;
  }

  // Stores `x` as column `rank`, turned by the sign rule, and returns the factor that it took.
  TF_INLINE T store_with_sign(u32 position, u32 rank, const T* x, u32 length, double weight) const {
    double largest = 0;
    for (u32 row = 0; row < length; ++row) largest = fmax(largest, squared_magnitude(x[row]));
    u32 pivot = 0;
    while (squared_magnitude(x[pivot]) < kPivotShare * kPivotShare * largest) ++pivot;

    const T factor = times(weight * (scale / scale), conjugate(polar(x[pivot]).phase));
    Element* out = result<Element>(position, length * side);
    for (u32 row = 0; row < length; ++row) {
      const T entry = times(factor, x[row]);
      out[row * side + rank] =
          row == pivot ? convert<Element>(convert<double>(entry)) : convert<Element>(entry);
    }
    return factor;
  }

  TF_INLINE void finish_qr(SmallQr<T> qr) const {
    Element *q = result<Element>(0, rows * side), *r = result<Element>(1, side * columns);
    for (u32 k = 0; lane < columns && k < side; ++k) {
      const double factor = scale * row_sign<P>(reflectors[k].diagonal);
      r[k * columns + lane] = convert<Element>(times(factor, qr.r(k, lane)));
    }
    if (!has_vector) return;
    set_unit_vector(left.column(lane), lane, rows);
    qr.apply_q(left.column(lane));
    const double sign = scale / scale * row_sign<P>(reflectors[lane].diagonal);
    for (u32 row = 0; row < rows; ++row) {
      q[row * side + lane] = convert<Element>(times(sign, left(row, lane)));
    }
  }

  // The R of y is diagonal to rounding, and its Q holds the right vectors.
  TF_INLINE void finish_svd() const {
    const SmallQr<T> qr{y, side, reflectors};
    qr.factor();
    const Polar<T> value = polar(has_vector ? qr.r(lane, lane) : T{});
    const u32 rank = rank_in_warp(fmax(value.magnitude, 0.0), side);
    if (!has_vector) return;
    T* const right = a.column(lane);
    set_unit_vector(right, lane, side);
    right[lane] = value.phase;
    qr.apply_q(right);

    const bool swaps = job.matrix->is_adjoint;
    const T *u = swaps ? right : left.column(lane), *v = swaps ? left.column(lane) : right;
    const T factor = store_with_sign(0, rank, u, swaps ? side : rows, 1);
    result<typename P::Real>(1, side)[rank] = value.magnitude * scale;
    const u32 length = swaps ? rows : side;
    Element* vh = result<Element>(2, side * length) + rank * length;
    for (u32 row = 0; row < length; ++row) {
      vh[row] = convert<Element>(conjugate(times(factor, v[row])));
    }
  }

  // Singular vectors mix the eigenvectors of values w and -w, but those of a shifted, positive
  // matrix do not. With the left vectors L, (a + shift) L = Y + shift L is nearly orthogonal.
  TF_INLINE void finish_eigh() {
    const double shift = 2 * sqrt(fmax(shuffle(squared_length(), 0), 1.0));
    for (u32 row = 0; has_vector && row < side; ++row) {
      multiply_add(y(row, lane), shift, left(row, lane));
    }
    __syncthreads();
    if (!orthogonalise(y, left, 0, kTolerance)) scale = not_a_number();
    const double length = sqrt(squared_length());
    const u32 rank = rank_in_warp(-length, side);
    if (!has_vector) return;
    result<typename P::Real>(0, side)[rank] = (length - shift) * scale;
    if (P::kHasVectors) store_with_sign(1, rank, y.column(lane), side, 1 / length);
  }
};

// The list of buffers starts with the matrices and ends with their factors.
template <class P>
TF_INLINE void small_matrices(const Matrix* matrices, const Task* tasks,
                              const typename P::Buffers& buffers) {
  using T = typename P::Working;
  static_assert(kWarp * sizeof(Reflector<T>) <= P::kScratchBytes);
  const auto job = Job<T>::numbered(blockIdx.x, matrices, tasks, nullptr);
  SmallMatrix<P> matrix{job, buffers};
  matrix.load();
  const SmallQr<T> qr{matrix.a, matrix.columns, matrix.reflectors};
  qr.factor();
  if constexpr (P::kKind == kSvd && !P::kHasVectors) return matrix.find_singular_values(qr);
  if constexpr (P::kKind == kQr) matrix.finish_qr(qr);
  if constexpr (P::kKind != kQr) matrix.find_left_vectors(qr);
  if constexpr (P::kKind == kSvd) matrix.finish_svd();
  if constexpr (P::kKind == kEigh) matrix.finish_eigh();
}

}  // namespace tenferro
