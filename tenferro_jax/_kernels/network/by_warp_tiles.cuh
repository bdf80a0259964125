// A block's part of a larger step: a warp, or several together, sum one tile of the result on the
// FP64 tensor cores. The factors are in the L2 cache and a tile is used once, so fragments go
// straight from global memory to registers.
#pragma once

#include "core/mma.cuh"
#include "network/current_step.cuh"

namespace tenferro {

// All three tensors hold `Element`.
template <class P, class Element>
class ByWarpTiles {
  using Atom = DmmaAtom;
  using Accumulator = decltype(with_precision<double>(Element{}));

  static constexpr u32 kSide = 16, kTile = kSide * kSide, kWarps = P::kThreads / Atom::kLanes;
  static constexpr u32 kFragment = kSide / Atom::kMnLanes;  // A lane's rows, and its columns.
  // MMAs along K whose loads are issued together, and those of them that are adjacent.
  static constexpr u32 kMmasInFlight = P::kMmasInFlight;
  static constexpr u32 kMmasInRun = kMmasInFlight < 4 ? kMmasInFlight : 4;
  static constexpr u32 kOutside = 1u << 31;
  static_assert(kTile == P::kThreads && 2 * kSide == Atom::kLanes);

  using Sums = Accumulator[kFragment][kFragment][Atom::kAccumulatorsPerN];

  // Where a row starts in lhs, or a column in rhs, and what it adds to an offset in the result.
  struct alignas(8) Line {
    u32 factor, out;
  };

  struct Scratch {
    Accumulator sums[kWarps][kSide][kSide];
    Line lines[kWarps][2][kSide];  // The rows, and the columns.
  };
  static_assert(sizeof(Scratch) <= P::kScratchBytes);

 public:
  TF_INLINE explicit ByWarpTiles(u32 block)
      : tile_((block * current().step.rounds * kWarps + warp()) / current().step.split_k) {
    find_lines();
  }

  TF_INLINE void run(const char* lhs, const char* rhs, const BufferList<P::kBuffers>& buffers) {
    for (u32 round = 1;; ++round) {
      Sums sums = {};
      multiply(sums, reinterpret_cast<const Element*>(lhs), reinterpret_cast<const Element*>(rhs));
      stage(sums);
      __syncthreads();
      store_tiles(buffers);
      if (round == current().step.rounds) break;
      __syncthreads();
      tile_ += kWarps;
      find_lines();
      __syncthreads();
    }
  }

 private:
  static TF_INLINE CurrentStep<P>& current() { return CurrentStep<P>::get(); }
  static TF_INLINE Scratch& scratch() { return *reinterpret_cast<Scratch*>(current().scratch()); }

  static TF_INLINE u32 warp() { return threadIdx.x / Atom::kLanes; }
  static TF_INLINE u32 lane() { return threadIdx.x % Atom::kLanes; }
  static TF_INLINE u32 k_lane() { return lane() % Atom::kKLanes; }
  static TF_INLINE u32 line_of(u32 i) { return i * Atom::kMnLanes + lane() / Atom::kKLanes; }

  // Each lane finds one line. One that the result lacks reads the first, and is not stored.
  TF_INLINE void find_lines() const {
    const SmallStep& step = current().step;
    const u32 m_tiles = (step.m + kSide - 1) / kSide, n_tiles = (step.n + kSide - 1) / kSide;
    const bool is_column = lane() >= kSide;
    const u32 index =
        kSide * (is_column ? tile_ % n_tiles : tile_ / n_tiles % m_tiles) + lane() % kSide;

    Line line{};
    const auto advance = [&](const DirectAxis& axis, u32 coordinate) {
      line.factor += coordinate * (is_column ? axis.rhs_stride : axis.lhs_stride);
      line.out += coordinate * u32(axis.out_stride);
    };
    const u32 first_batch_axis = step.m_rank + step.n_rank;
    if (tile_ < step.outputs && index < (is_column ? step.n : step.m)) {
      current().for_coordinates(tile_ / n_tiles / m_tiles, first_batch_axis, step.kept_rank,
                                advance);
      if (is_column) line.out = 0;  // The row has the batch's offset.
      current().for_coordinates(index, is_column ? step.m_rank : 0,
                                is_column ? first_batch_axis : step.m_rank, advance);
    } else {
      line.out = kOutside;
    }
    scratch().lines[warp()][is_column][lane() % kSide] = line;
  }

  // The warps that share a tile take runs of K in turn.
  static TF_INLINE void multiply(Sums& sums, const Element* lhs, const Element* rhs) {
    constexpr u32 kRun = kMmasInRun * Atom::kKLanes;
    const u32 terms = current().step.k, split_k = current().step.split_k;
    u32 rows[kFragment], columns[kFragment];
#pragma unroll
    for (u32 i = 0; i < kFragment; ++i) {
      rows[i] = scratch().lines[warp()][0][line_of(i)].factor;
      columns[i] = scratch().lines[warp()][1][line_of(i)].factor;
    }
    for (u32 first = warp_uniform(warp() % split_k * kRun); first < terms;
         first += split_k * kMmasInFlight * Atom::kKLanes) {
      const auto first_term = [&](u32 mma) {
        return first + mma / kMmasInRun * split_k * kRun + mma % kMmasInRun * Atom::kKLanes;
      };
      Element a[kMmasInFlight][kFragment] = {}, b[kMmasInFlight][kFragment] = {};
#pragma unroll
      for (u32 mma = 0; mma < kMmasInFlight; ++mma) {
        const u32 term = first_term(mma) + k_lane();
        if (term >= terms) continue;
        const FactorOffsets offsets = current().term_offsets()[term];
#pragma unroll
        for (u32 i = 0; i < kFragment; ++i) {
          a[mma][i] = lhs[rows[i] + offsets.lhs];
          b[mma][i] = rhs[columns[i] + offsets.rhs];
        }
      }
#pragma unroll
      for (u32 mma = 0; mma < kMmasInFlight; ++mma) {
        if (first_term(mma) >= terms) break;
        Accumulator wide_a[kFragment], wide_b[kFragment];
#pragma unroll
        for (u32 i = 0; i < kFragment; ++i) {
          wide_a[i] = convert<Accumulator>(a[mma][i]);
          wide_b[i] = convert<Accumulator>(b[mma][i]);
        }
        Atom::prepare<Element>(wide_a);
        Atom::multiply(sums, wide_a, wide_b);
      }
    }
  }

  static TF_INLINE void stage(const Sums& sums) {
#pragma unroll
    for (u32 i = 0; i < kFragment; ++i) {
#pragma unroll
      for (u32 j = 0; j < kFragment; ++j) {
        Accumulator* const pair =
            &scratch().sums[warp()][line_of(i)][j * Atom::kMnLanes + 2 * k_lane()];
        pair[0] = sums[i][j][0], pair[1] = sums[i][j][1];
      }
    }
  }

  // Each thread takes one element of every tile. Adjacent threads take adjacent columns.
  static TF_INLINE void store_tiles(const BufferList<P::kBuffers>& buffers) {
    const u32 i = threadIdx.x / kSide, j = threadIdx.x % kSide, split_k = current().step.split_k;
    for (u32 first = 0; first < kWarps; first += split_k) {
      const u32 row = scratch().lines[first][0][i].out, column = scratch().lines[first][1][j].out;
      if ((row | column) & kOutside) continue;
      Accumulator sum = scratch().sums[first][i][j];
      for (u32 k = 1; k < split_k; ++k) accumulate(sum, scratch().sums[first + k][i][j]);
      current().template store<Element>(buffers, row + column, sum);
    }
  }

  u32 tile_;
};

}  // namespace tenferro
