// Blocked Householder QR of many matrices in one launch, and products with its Q.
//
// The reflectors are LAPACK's, I - tau v v^H. A panel's 16 together are I - V T V^H.
// The QR is left-looking: a block owns a panel, applies the earlier panels' reflectors as they
// become ready, and then factors its own.
#pragma once

#include "linalg/panel_products.cuh"

namespace tenferro {

// The reflector whose adjoint takes a column x to `diagonal` times the first unit vector e.
template <class T>
struct Reflector {
  using Real = RealOf<T>;

  Real shift, diagonal;  // v = x + shift e
  T tau;

  // From the column's first entry, and the squared norm of the others.
  static TF_INLINE Reflector of(T first, Real tail) {
    constexpr Real kNegligible = kIsSingle<T> ? 1e-24 : 1e-200;
    const Real head = real_part(first), squared_norm = squared_magnitude(first) + tail;
    if (squared_norm < kNegligible || (tail == 0 && is_real(first))) return {0, head, T{}};
    const Real shift = copysign(sqrt(squared_norm), head);
    T overlap = convert<T>(squared_norm);  // x^H v
    multiply_add(overlap, shift, conjugate(first));
    return {shift, -shift, reciprocal(overlap)};
  }

  // The vector's first entry.
  TF_INLINE T shifted(T first) const {
    accumulate(first, convert<T>(shift));
    return first;
  }
};

// Shared memory. After it comes the block's panel, if that has at most `staged_rows` rows.
template <class T>
struct alignas(16) HouseholderScratch {
  PartialSums<T> partials;
  T products[kPanel][kPanel], t[kPanel][kPanel + 1], weights[kPanel][kFactorPitch<T, kPanel>];
  Reflector<T> reflectors[kPanel];
  u32 ticket;

  template <class P>
  static TF_INLINE HouseholderScratch& get() {
    static_assert(sizeof(HouseholderScratch) <= P::kScratchBytes);
    return *reinterpret_cast<HouseholderScratch*>(shared_memory());
  }

  // Where to work on a panel. At this pitch neither product meets a bank twice.
  TF_INLINE Columns<T> stage(Columns<T> panel, u32 staged_rows) {
    if (panel.rows > staged_rows) return panel;
    return {reinterpret_cast<T*>(this + 1), panel.rows + u32{16 / sizeof(T)}, panel.rows};
  }
};

// Multiplies `panel` by the reflectors in panel `index` of `reflectors`, or by their adjoint.
template <bool Adjoint, class T>
TF_INLINE void reflect(Columns<T> reflectors, u32 index, Columns<T> panel,
                       HouseholderScratch<T>& scratch) {
  const Columns<T> v = reflectors.panel(index);
  const u32 i = half_warp(), j = half_warp_lane(), first = index * kPanel;
  const T t = v(v.rows + j, i);
  scratch.products[i][j] = inner_product(v, panel, first, scratch.partials);
  (Adjoint ? scratch.t[i][j] : scratch.t[j][i]) = conjugate_if<Adjoint>(t);
  __syncthreads();
  T weight{};
#pragma unroll
  for (u32 k = 0; k < kPanel; ++k) multiply_add(weight, scratch.t[i][k], scratch.products[k][j]);
  scratch.weights[i][j] = negated(weight);
  __syncthreads();
  // Forming a real Q would spill registers with two tiles in flight.
  add_product<Adjoint || kIsComplex<T> ? 2 : 1>(v, scratch.weights, panel, first);
  __syncthreads();
}

// Unblocked QR of a panel from row `top` on, with a thread for a row. One pass applies a reflector
// and multiplies by the next column, and every warp derives the next reflector for itself, so a
// column costs one barrier. The reflectors go to `scratch`, and their columns stay unshifted.
// From `width` on the columns are zero.
template <class T>
TF_INLINE void factor_panel(Columns<T> panel, u32 top, u32 width, HouseholderScratch<T>& scratch) {
  constexpr u32 kInFlight = 4;
  const u32 warp = threadIdx.x / 32, own = half_warp_lane();
  T* const factors = scratch.partials[warp] + 2 * kPanel;  // Of the last reflector in each column.
  if (threadIdx.x < kPanel && own >= width) scratch.reflectors[own] = {};
  T factor{};
#pragma unroll 1
  for (u32 k = 0; k < width; ++k) {
    T sums[kPanel] = {};
    if (top + k + 32 * warp < panel.rows) {
      if (threadIdx.x % 32 < kPanel) factors[own] = factor;
      __syncwarp();
#pragma unroll 1
      for (u32 row = top + k + threadIdx.x; row < panel.rows; row += kPanelThreads) {
        T next = panel(row, k);
        const T last = panel(row, k - (k > 0));
        multiply_add(next, factors[k], last);
        next = row > top + k ? conjugate(next) : T{};
#pragma unroll
        for (u32 first = 0; first < kPanel; first += kInFlight) {
          if (first + kInFlight <= k || first >= width) continue;
          T entries[kInFlight], own_factors[kInFlight];
#pragma unroll
          for (u32 i = 0; i < kInFlight; ++i) {
            entries[i] = panel(row, first + i), own_factors[i] = factors[first + i];
          }
#pragma unroll
          for (u32 i = 0; i < kInFlight; ++i) {
            multiply_add(entries[i], own_factors[i], last);
            multiply_add(sums[first + i], next, entries[i]);
            if (first + i >= k) panel(row, first + i) = entries[i];
          }
        }
      }
      sums[0] = transposed_sum(sums);
    }
    if (threadIdx.x % 32 < kPanel) scratch.partials[warp][k % 2 * kPanel + own] = sums[0];
    __syncthreads();

    T product{}, entry = panel(top + k, own);
#pragma unroll
    for (u32 i = 0; i < kPanelWarps; ++i) {
      accumulate(product, scratch.partials[i][k % 2 * kPanel + own]);
    }
    const T first = from_half_warp(entry, k);
    const auto reflector = Reflector<T>::of(first, from_half_warp(real_part(product), k));
    multiply_add(product, conjugate(reflector.shifted(first)), entry);
    factor = own > k ? negated(times(conjugate(reflector.tau), product)) : T{};
    // Other warps may still be reading this row.
    multiply_add(entry, reflector.shifted(first), factor);
    if (threadIdx.x < kPanel) scratch.products[k][own] = entry;
    if (threadIdx.x == 0) scratch.reflectors[k] = reflector;
  }
  __syncthreads();
  if (half_warp() < width) panel(top + half_warp(), own) = scratch.products[half_warp()][own];
  __syncthreads();
}

// T is the inverse of the upper triangle of V^H V, with 1 / tau on its diagonal. A half-warp solves
// for a column.
template <class T>
TF_INLINE void store_t(Columns<T> v, u32 top, Columns<T> home, HouseholderScratch<T>& scratch) {
  const u32 column = half_warp(), row = half_warp_lane();
  scratch.products[column][row] = inner_product(v, v, top, scratch.partials);
  __syncthreads();
  T t = convert<T>(row == column);
  for (u32 k = kPanel - 1; k > 0; --k) {
    const T solved = times(scratch.reflectors[k].tau, from_half_warp(t, k));
    if (row < k) multiply_add(t, negated(conjugate(scratch.products[k][row])), solved);
  }
  home(home.rows + row, column) = times(scratch.reflectors[row].tau, t);
}

// `counters` starts at zero. It holds a ticket counter, and how many panels of each matrix are
// factored. Tickets follow the panels' order, so a block waits only for blocks that have started.
template <class P>
TF_INLINE void householder_qr(const Matrix* matrices, const Task* panels,
                              typename P::Working* workspace, u32* counters, u32 staged_rows) {
  using T = typename P::Working;
  auto& scratch = HouseholderScratch<T>::template get<P>();
  if (threadIdx.x == 0) scratch.ticket = atomicAdd(counters, 1u);
  __syncthreads();
  const auto job = Job<T>::numbered(scratch.ticket, matrices, panels, workspace);
  u32* factored = counters + 1 + job.matrix_number();
  const Columns<T> whole = job[job.matrix->loaded], home = whole.panel(job.index);
  const Columns<T> panel = scratch.stage(home, staged_rows);
  const u32 top = job.index * kPanel, side = min(whole.rows, job.matrix->panels * kPanel);

  if (panel.data != home.data) fill(panel, home);
  __syncthreads();
  for (u32 earlier = 0; earlier < min(top, side) / kPanel; ++earlier) {
    if (threadIdx.x == 0) acquire_wait(factored, earlier + 1);
    __syncthreads();
    reflect<true>(whole, earlier, panel, scratch);
  }
  const bool has_reflectors = top < side;  // The last panels of a wide matrix have none.
  if (has_reflectors) factor_panel(panel, top, min(kPanel, job.matrix->columns - top), scratch);

  const Columns<T> triangle = job[job.matrix->triangle];
  copy_entries(panel.rows, panel, [&](u32 row, u32 j, T r) {
    T v{};
    if (row >= top + j) {
      const Reflector<T> reflector = scratch.reflectors[j];
      v = row == top + j ? reflector.shifted(r) : r;
      r = convert<T>(row == top + j ? reflector.diagonal : 0);
    }
    if (row < side && P::kKind == kQr) triangle(top + j, row) = conjugate(r);
    if (row < side && P::kKind != kQr) triangle(row, top + j) = r;
    if (row >= top) home(row, j) = panel(row, j) = v;
  });
  if (!has_reflectors) return;
  __syncthreads();
  store_t(panel, top, home, scratch);
  __syncthreads();
  if (threadIdx.x == 0) release_increment(factored);
}

// The side whose reflectors and vectors a block takes: 0 for the left.
template <class P>
TF_INLINE u32 own_side() {
  return P::kKind == kEigh ? 1 : blockIdx.y;
}

// Gives each panel of a reduction's reflectors its T.
template <class P>
TF_INLINE void join_reflectors(const Matrix* matrices, const Task* panels,
                               typename P::Working* workspace) {
  using T = typename P::Working;
  auto& scratch = HouseholderScratch<T>::template get<P>();
  const auto job = Job<T>::numbered(blockIdx.x, matrices, panels, workspace);
  const Columns<T> v = job[job.matrix->reflectors[own_side<P>()]].panel(job.index);
  const u32 top = job.index * kPanel, j = threadIdx.x;
  if (j < kPanel) scratch.reflectors[j].tau = top + j < job.matrix->columns ? tau_of(v, j) : T{};
  store_t(v, top, v, scratch);
}

struct ApplySettings {
  u32 staged_rows;
  u32 matrices, group_rank;  // If the rank is not 0, only so many of all their values are kept.
};

// Whether that many values exceed all of the panel's, by more than rounding the results can undo.
template <class T>
TF_INLINE bool is_cut_off(Job<T> job, const Matrix* matrices, ApplySettings settings, u32& count) {
  const auto magnitude = [&](u32 column) {
    return fabs(job.spectrum().values()[column]) * job.scale();
  };
  const u32 rank = min(job.index * kPanel + half_warp_lane(), job.matrix->kept - 1);
  const double bound = half_warp_max(magnitude(job.spectrum().sorted()[rank])) * 1.001 + 1e-37;
  if (threadIdx.x == 0) count = 0;
  __syncthreads();
  u32 larger = 0;
  for (u32 i = threadIdx.x / 32; i < settings.matrices; i += kPanelWarps) {
    job.matrix = matrices + i;
    for (u32 j = threadIdx.x % 32; j < job.matrix->columns; j += 32) larger += magnitude(j) > bound;
  }
  atomicAdd(&count, larger);
  __syncthreads();
  return count >= settings.group_rank;
}

// Makes a panel of Q from the identity, or of a side's vectors from those of the reduced matrix.
template <class P>
TF_INLINE void apply_q(const Matrix* matrices, const Task* panels, typename P::Working* workspace,
                       ApplySettings settings) {
  using T = typename P::Working;
  auto& scratch = HouseholderScratch<T>::template get<P>();
  const auto job = Job<T>::numbered(blockIdx.x, matrices, panels, workspace);
  const Matrix& matrix = *job.matrix;
  const u32 side = own_side<P>(), top = job.index * kPanel;
  if (top >= matrix.kept) return;
  const Columns<T> home = job[matrix.vectors[side]].panel(job.index);
  const Columns<T> panel = scratch.stage(home, settings.staged_rows);

  if constexpr (P::kKind == kQr) {
    for_each_entry(panel.rows, [&](u32 row, u32 j) { panel(row, j) = convert<T>(row == top + j); });
  } else {
    if (settings.group_rank && is_cut_off(job, matrices, settings, scratch.ticket)) {
      return for_each_entry(home.rows, [&](u32 row, u32 j) { home(row, j) = {}; });
    }
    const Spectrum spectrum = job.spectrum();
    const Columns<double> reduced = spectrum.vectors(side == 0, 0);
    fill(panel, [&](u32 row, u32 j) {
      const u32 column = spectrum.sorted()[min(top + j, matrix.kept - 1)];
      const double x = reduced(min(row, matrix.columns - 1), column);
      return convert<T>(row < matrix.columns && top + j < matrix.kept ? x : 0);
    });
  }
  __syncthreads();
  const u32 factors = 1 + (side == 0 && matrix.is_tall);
  for (u32 factor = 0; factor < factors; ++factor) {
    const bool is_of_qr = P::kKind == kQr || factor > 0;
    const Columns<T> reflectors = job[is_of_qr ? matrix.loaded : matrix.reflectors[side]];
    // Later reflectors start below the ones in a panel of the identity.
    for (u32 left = P::kKind == kQr ? job.index + 1 : matrix.panels; left > 0; --left) {
      reflect<false>(reflectors, left - 1, panel, scratch);
    }
  }
  if (panel.data != home.data) fill(home, panel);
}

}  // namespace tenferro
