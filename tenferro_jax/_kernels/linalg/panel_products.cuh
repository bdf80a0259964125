// The two products of which blocked reflectors and merged vectors are made.
#pragma once

#include "core/mma.cuh"
#include "linalg/workspace.cuh"

namespace tenferro {

// A lane's place in the MMA's fragments, as core/hardware.cuh names it.
TF_INLINE u32 lane_g() { return threadIdx.x % 32 / 4; }
TF_INLINE u32 lane_t() { return threadIdx.x % 4; }

// A warp's accumulators for a 16x16 tile.
template <class T>
using TileSums = T[2][2][DmmaAtom::kAccumulatorsPerN];

// A warp adds the product of 16x4 and 4x16 fragments. Single precision is for cards with little
// FP64, and shuffles there are as fast as the three TF32 products that it would take.
template <class T>
TF_INLINE void multiply_fragments(TileSums<T>& sums, const T (&a)[2], const T (&b)[2]) {
  if constexpr (kIsSingle<T>) {
#pragma unroll 1
    for (u32 k = 0; k < 4; ++k) {
      const T rows[] = {shuffle(a[0], 4 * lane_g() + k), shuffle(a[1], 4 * lane_g() + k)};
#pragma unroll
      for (u32 j = 0; j < 4; ++j) {
        const T column = shuffle(b[j / 2], 8 * lane_t() + j % 2 * 4 + k);
        multiply_add(sums[0][j / 2][j % 2], rows[0], column);
        multiply_add(sums[1][j / 2][j % 2], rows[1], column);
      }
    }
  } else {
    DmmaAtom::multiply(sums, a, b);
  }
}

// Two of the `2 * Lanes` rows that `Lanes` lanes share. Which two does not matter to a product, so
// they are chosen to make the accesses wide.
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

template <class T>
using PartialSums = T[kPanelWarps][kPanelThreads];

// The block forms a^H b of two panels from row `first` on, split-K over its warps. Thread 16 i + j
// gets entry (i, j).
template <class T>
TF_INLINE T inner_product(Columns<T> a, Columns<T> b, u32 first, PartialSums<T>& partials) {
  const u32 warp = threadIdx.x / 32, g = lane_g(), t = lane_t();
  // Both b's columns and the partial sums are in an order that spreads them over the banks.
  const auto place = [](u32 i, u32 j) { return i * kPanel + (j + 4 * i) % kPanel; };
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
        load_rows<4>(rhs[i][half], &b(at, g / 2 + g % 2 * 4 + 8 * half), t);
      }
    }
#pragma unroll
    for (u32 i = 0; i < kInFlight; ++i) {
      if (row + i * kStep >= a.rows) break;
#pragma unroll
      for (u32 k = 0; k < 2; ++k) {
        const T x[] = {conjugate(lhs[i][0][k]), conjugate(lhs[i][1][k])};
        const T y[] = {rhs[i][0][k], rhs[i][1][k]};
        multiply_fragments(sums, x, y);
      }
    }
  }

#pragma unroll
  for (u32 i = 0; i < 8; ++i) {
    const u32 m = i / 4, n = i / 2 % 2, e = i % 2;
    partials[warp][place(g + 8 * m, 8 * n + t + 4 * e)] = sums[m][n][e];
  }
  __syncthreads();
  const u32 own = place(half_warp(), half_warp_lane());
  T sum = partials[0][own];
#pragma unroll
  for (u32 other = 1; other < kPanelWarps; ++other) accumulate(sum, partials[other][own]);
  __syncthreads();
  return sum;
}

// The pitch at which a warp reads the right factor from shared memory without bank conflicts.
template <class T, u32 Columns>
constexpr u32 kFactorPitch = Columns + 32 / sizeof(T);

// A lane's share of the 16x16 tile at (row, column), as the left factor of a product.
template <class T>
struct LeftTile {
  T fragments[4][2];

  static TF_INLINE LeftTile at(Columns<T> matrix, u32 row, u32 column) {
    LeftTile tile;
#pragma unroll
    for (u32 k = 0; k < 4; ++k) {
      load_rows<8>(tile.fragments[k], &matrix(row, column + 4 * k + lane_t()), lane_g());
    }
    return tile;
  }
};

// A warp multiplies 16 rows of `depth` columns by `factor`, and writes the product to those rows of
// `result`, or else `adds` it. `tile_at(k)` gives their 16 columns from k on.
template <class T, u32 Pitch, class TileAt>
TF_INLINE void multiply_rows(TileAt tile_at, const T (*factor)[Pitch], u32 depth, bool adds,
                             Columns<T> result, u32 row) {
  const u32 g = lane_g(), t = lane_t();
  TileSums<T> sums = {};
#pragma unroll
  for (u32 i = 0; adds && i < 4; ++i) {
    T rows[2];
    load_rows<8>(rows, &result(row, i / 2 * 8 + 2 * t + i % 2), g);
    sums[0][i / 2][i % 2] = rows[0], sums[1][i / 2][i % 2] = rows[1];
  }
#pragma unroll 2
  for (u32 first = 0; first < depth; first += kPanel) {
    const LeftTile<T> tile = tile_at(first);
#pragma unroll
    for (u32 k = 0; k < 4; ++k) {
      const T y[] = {factor[first + 4 * k + t][g], factor[first + 4 * k + t][g + 8]};
      multiply_fragments(sums, tile.fragments[k], y);
    }
  }
#pragma unroll
  for (u32 i = 0; i < 4; ++i) {
    store_rows<8>(sums[0][i / 2][i % 2], sums[1][i / 2][i % 2],
                  &result(row, i / 2 * 8 + 2 * t + i % 2), g);
  }
}

// The block adds a panel's product with a 16x16 `factor` to another, from row `first` on.
template <u32 InFlight, class T, u32 Pitch>
TF_INLINE void add_product(Columns<T> a, const T (*factor)[Pitch], Columns<T> sum, u32 first) {
  constexpr u32 kStep = kPanelWarps * kPanel;
#pragma unroll 1
  for (u32 row = first + threadIdx.x / 32 * kPanel; row < a.rows; row += InFlight * kStep) {
    LeftTile<T> tiles[InFlight];
#pragma unroll
    for (u32 i = 0; i < InFlight; ++i) {
      if (row + i * kStep < a.rows) tiles[i] = LeftTile<T>::at(a, row + i * kStep, 0);
    }
#pragma unroll
    for (u32 i = 0; i < InFlight; ++i) {
      if (row + i * kStep >= a.rows) break;
      multiply_rows([&](u32) { return tiles[i]; }, factor, kPanel, true, sum, row + i * kStep);
    }
  }
}

}  // namespace tenferro
