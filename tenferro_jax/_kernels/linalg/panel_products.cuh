// The two products of which blocked reflectors and merged vectors are made, on FP64 MMAs.
#pragma once

#include "core/mma.cuh"
#include "linalg/workspace.cuh"

namespace tenferro {

// A lane's place in the MMA's fragments, as core/hardware.cuh names it.
TF_INLINE u32 lane_g() { return threadIdx.x % 32 / 4; }
TF_INLINE u32 lane_t() { return threadIdx.x % 4; }

// Two of the `2 * Lanes` rows that `Lanes` lanes share. Which two does not matter to a product, so
// they are chosen to make every access 16 bytes.
template <u32 Lanes, class T>
TF_INLINE void load_rows(T (&rows)[2], const T* column, u32 lane) {
  if constexpr (kIsComplex<T>) {
    rows[0] = column[lane], rows[1] = column[lane + Lanes];
  } else {
    const auto both = reinterpret_cast<const Complex<T>*>(column)[lane];
    rows[0] = both.re, rows[1] = both.im;
  }
}

template <u32 Lanes, class T>
TF_INLINE void store_rows(T first, T second, T* column, u32 lane) {
  if constexpr (kIsComplex<T>) {
    column[lane] = first, column[lane + Lanes] = second;
  } else {
    reinterpret_cast<Complex<T>*>(column)[lane] = {first, second};
  }
}

// A warp's accumulators for a 16x16 tile.
template <class T>
using TileSums = T[2][2][DmmaAtom::kAccumulatorsPerN];

template <class T>
using PartialSums = T[kPanelWarps][kPanelThreads];

// The block forms a^H b of two panels from row `first` on, split-K over its warps. Thread 16 i + j
// gets entry (i, j).
template <class T>
TF_INLINE T inner_product(Columns<T> a, Columns<T> b, u32 first, PartialSums<T>& partials) {
  const u32 warp = threadIdx.x / 32, g = lane_g(), t = lane_t();
  constexpr u32 kInFlight = kIsComplex<T> ? 2 : 4, kStep = 8 * kPanelWarps;
  TileSums<T> sums = {};
  for (u32 row = first + 8 * warp; row < a.rows; row += kInFlight * kStep) {
    T lhs[kInFlight][2][2], rhs[kInFlight][2][2];
#pragma unroll
    for (u32 i = 0; i < kInFlight; ++i) {
      const u32 at = min(row + i * kStep, a.rows - 8);  // Loads that are not used stay in bounds.
#pragma unroll
      for (u32 half = 0; half < 2; ++half) {
        load_rows<4>(lhs[i][half], &a(at, g + 8 * half), t);
        load_rows<4>(rhs[i][half], &b(at, g + 8 * half), t);
      }
    }
#pragma unroll
    for (u32 i = 0; i < kInFlight; ++i) {
      if (row + i * kStep >= a.rows) break;
#pragma unroll
      for (u32 k = 0; k < 2; ++k) {
        const T x[] = {conjugate(lhs[i][0][k]), conjugate(lhs[i][1][k])};
        const T y[] = {rhs[i][0][k], rhs[i][1][k]};
        DmmaAtom::multiply(sums, x, y);
      }
    }
  }

#pragma unroll
  for (u32 i = 0; i < 8; ++i) {
    const u32 m = i / 4, n = i / 2 % 2, e = i % 2;
    partials[warp][(g + 8 * m) * kPanel + 8 * n + 2 * t + e] = sums[m][n][e];
  }
  __syncthreads();
  T sum = partials[0][threadIdx.x];
#pragma unroll
  for (u32 other = 1; other < kPanelWarps; ++other) accumulate(sum, partials[other][threadIdx.x]);
  __syncthreads();
  return sum;
}

// The pitch at which a warp reads the right factor from shared memory without bank conflicts.
template <class T, u32 Columns>
constexpr u32 kFactorPitch = Columns + 32 / sizeof(T);

// A warp multiplies 16 rows of `depth` columns by `factor`, and writes the product or else `adds`
// it. `column(k)` and `result(j)` are where those rows start. The depth is a multiple of 16.
template <class T, u32 Pitch, class Column, class Result>
TF_INLINE void multiply_rows(Column column, const T (*factor)[Pitch], u32 depth, bool adds,
                             Result result) {
  const u32 g = lane_g(), t = lane_t();
  TileSums<T> sums = {};
#pragma unroll
  for (u32 i = 0; adds && i < 4; ++i) {
    T rows[2];
    load_rows<8>(rows, result(i / 2 * 8 + 2 * t + i % 2), g);
    sums[0][i / 2][i % 2] = rows[0], sums[1][i / 2][i % 2] = rows[1];
  }
#pragma unroll 2
  for (u32 first = 0; first < depth; first += kPanel) {
    T fragments[4][2];
#pragma unroll
    for (u32 k = 0; k < 4; ++k) load_rows<8>(fragments[k], column(first + 4 * k + t), g);
#pragma unroll
    for (u32 k = 0; k < 4; ++k) {
      const T y[] = {factor[first + 4 * k + t][g], factor[first + 4 * k + t][g + 8]};
      DmmaAtom::multiply(sums, fragments[k], y);
    }
  }
#pragma unroll
  for (u32 i = 0; i < 4; ++i) {
    store_rows<8>(sums[0][i / 2][i % 2], sums[1][i / 2][i % 2], result(i / 2 * 8 + 2 * t + i % 2),
                  g);
  }
}

// Shares out the tiles of 16 rows among the warps.
template <class Visit>
TF_INLINE void for_each_row_tile(u32 first, u32 rows, Visit visit) {
  for (u32 row = first + threadIdx.x / 32 * kPanel; row < rows; row += kPanelWarps * kPanel) {
    visit(row);
  }
}

}  // namespace tenferro
