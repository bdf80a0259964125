// Many matrix products in one launch. A thread block computes one tile of one result, in one of a
// few shapes. All sizes and addresses come from tables, so one cubin serves every block structure.
#pragma once

#include "core/arrivals.cuh"
#include "core/buffer_list.cuh"
#include "core/epilogue.cuh"
#include "grouped/matrix_tile.cuh"

namespace tenferro {

// One product in a result's sum.
struct GroupedTerm {
  u64 lhs, rhs;
  u32 lhs_pitch, rhs_pitch;
  u32 k, negated;
};

// A part of a result that tiles of one shape cover, row by row. Split-K has one for each split.
struct GroupedRegion {
  u64 out;  // The address of the result's first element.
  u32 out_pitch;
  u32 top, left, height, width;
  u32 first_tile;
  u32 first_term, terms;
  u32 scratch, counter;  // For the partial results of split-K.
  u16 tile_rows, tile_columns;
  u16 split, split_k;
  u32 shape;
  u32 negated_k_tiles;  // Those of its negated terms, which come first.
};

// This block's tile.
struct GroupedTile {
  u32 place;        // In its region.
  u32 row, column;  // In the result.
  u32 rows, columns;

  TF_INLINE explicit GroupedTile(const GroupedRegion& region)
      : place(blockIdx.x - region.first_tile) {
    const u32 across = (region.width + region.tile_columns - 1) / region.tile_columns;
    const u32 down = place / across * region.tile_rows,
              right = place % across * region.tile_columns;
    row = region.top + down;
    column = region.left + right;
    rows = min(u32{region.tile_rows}, region.height - down);
    columns = min(u32{region.tile_columns}, region.width - right);
  }
};

// Copies one K-tile after another of a matrix whose rows are `pitch` apart.
template <u32 Threads, class Layout, class T>
class MatrixKTiles {
  static constexpr u32 kWidth = Layout::kInner % 32 ? Layout::kInner % 16 ? 8 : 16 : 32;
  static constexpr u32 kHeight = Threads / kWidth;
  static_assert(Layout::kInner % kWidth == 0 && Layout::kOuter % kHeight == 0);

 public:
  TF_INLINE void start(const T* matrix, u32 pitch, u32 mn) {
    const u32 outer = y() + (Layout::kKMajor ? mn : 0);
    next_ = matrix + u64{outer} * pitch + x() + (Layout::kKMajor ? 0 : mn);
    pitch_ = pitch;
  }

  // What lies beyond `mn_left` or `k` becomes zero.
  TF_INLINE void load(T* k_tile, i32 mn_left, i32 k) const {
    const i32 inner = (Layout::kKMajor ? k : mn_left) - i32(x());
    const i32 outer = (Layout::kKMajor ? mn_left : k) - i32(y());
    k_tile += y() * Layout::kPitch + x();
#pragma unroll
    for (u32 i = 0; i < Layout::kOuter; i += kHeight) {
      const T* const row = next_ + u64{pitch_} * i;
#pragma unroll
      for (u32 j = 0; j < Layout::kInner; j += kWidth) {
        copy_async(k_tile + i * Layout::kPitch + j, row + j, i32(i) < outer && i32(j) < inner);
      }
    }
  }

  TF_INLINE void advance() {
    next_ += Layout::kKMajor ? Layout::kInner : u64{pitch_} * Layout::kOuter;
  }

 private:
  static TF_INLINE u32 x() { return threadIdx.x % kWidth; }
  static TF_INLINE u32 y() { return threadIdx.x / kWidth; }

  const T* next_ = nullptr;
  u32 pitch_ = 0;
};

// The main loop's source: the K-tiles of a tile's terms, in order.
template <class P, class S>
class TermKTiles {
  using Lhs = typename P::Lhs;
  using Rhs = typename P::Rhs;

 public:
  TF_INLINE TermKTiles(const GroupedTile& tile, const GroupedTerm* terms, u32 count,
                       const typename P::Buffers& buffers)
      : tile_(tile), next_(terms), buffers_(buffers), terms_left_(count) {
    start_term();
  }

  TF_INLINE bool has_k_tile() const { return k_left_ > 0; }
  TF_INLINE void load_lhs(Lhs* k_tile) const { lhs_.load(k_tile, tile_.rows, k_left_); }
  TF_INLINE void load_rhs(Rhs* k_tile) const { rhs_.load(k_tile, tile_.columns, k_left_); }

  TF_INLINE void advance() {
    lhs_.advance();
    rhs_.advance();
    k_left_ -= S::kK;
    if (k_left_ <= 0) start_term();
  }

 private:
  TF_INLINE void start_term() {
    if (terms_left_ == 0) return;
    --terms_left_;
    const GroupedTerm term = *next_++;
    lhs_.start(buffers_.template at<const Lhs>(term.lhs), term.lhs_pitch, tile_.row);
    rhs_.start(buffers_.template at<const Rhs>(term.rhs), term.rhs_pitch, tile_.column);
    k_left_ = term.k;
  }

  const GroupedTile& tile_;
  const GroupedTerm* next_;
  const typename P::Buffers& buffers_;
  MatrixKTiles<P::kThreads, typename S::Lhs, Lhs> lhs_;
  MatrixKTiles<P::kThreads, typename S::Rhs, Rhs> rhs_;
  u32 terms_left_;
  i32 k_left_ = 0;  // What is left of the current term.
};

// Calls visit(row, column) for each element of a tile, with neighbouring threads along its rows.
template <u32 Threads, class Visit>
TF_INLINE void for_each_element(const GroupedTile& tile, Visit visit) {
  const u32 shift = tile.columns > 1 ? 32 - __clz(tile.columns - 1) : 0;
  const u32 width = min(1u << shift, Threads);
  for (u32 column = threadIdx.x & (width - 1); column < tile.columns; column += width) {
#pragma unroll 4
    for (u32 row = threadIdx.x >> shift; row < tile.rows; row += max(Threads >> shift, 1u)) {
      visit(row, column);
    }
  }
}

// For split-K. Returns false in every block but the last to finish, which adds up the partial
// results in a fixed order, into `product`.
template <u32 Threads, class T>
TF_INLINE bool join_partials(const GroupedRegion& region, const GroupedTile& tile, T* product,
                             u32 pitch, T* partials, u32* arrivals) {
  const u32 size = tile.rows * tile.columns, split_k = region.split_k;
  const u32 room =
      min(u32{region.tile_rows}, region.height) * min(u32{region.tile_columns}, region.width);
  partials += region.scratch + tile.place * split_k * room;
  T* const own = partials + region.split * size;
  for_each_element<Threads>(tile, [&](u32 row, u32 column) {
    own[row * tile.columns + column] = product[row * pitch + column];
  });
  __threadfence();
  if (!arrives_last(arrivals + region.counter + tile.place, split_k)) return false;

  constexpr u32 kInFlight = 8;
  for (u32 first = threadIdx.x; first < size; first += kInFlight * Threads) {
    T sums[kInFlight] = {};
#pragma unroll 2
    for (u32 split = 0; split < split_k; ++split) {
#pragma unroll
      for (u32 i = 0; i < kInFlight; ++i) {
        accumulate(sums[i], partials[split * size + min(first + i * Threads, size - 1)]);
      }
    }
#pragma unroll
    for (u32 i = 0; i < kInFlight; ++i) {
      const u32 element = first + i * Threads;
      if (element < size)
        product[element / tile.columns * pitch + element % tile.columns] = sums[i];
    }
  }
  __syncthreads();
  return true;
}

template <class... Shapes>
struct TileShapes {
  // Multiplies in the tile's own shape, and returns the product's pitch.
  template <class P>
  static TF_INLINE u32 multiply(const GroupedRegion& region, const GroupedTile& tile,
                                const GroupedTerm* terms, const typename P::Buffers& buffers) {
    u32 shape = 0, pitch = 0;
    terms += region.first_term;
    ((shape++ == region.shape &&
      (multiply_tile<P, Shapes>(TermKTiles<P, Shapes>(tile, terms, region.terms, buffers),
                                region.negated_k_tiles),
       pitch = Shapes::kOutPitch)) ||
     ...);
    return pitch;
  }
};

// `owners` holds each block's region. The list of buffers ends in the scratch and the counters of
// split-K.
template <class P>
TF_INLINE void grouped(const u32* owners, const GroupedRegion* regions, const GroupedTerm* terms,
                       const typename P::Out* alpha, const typename P::Out* beta,
                       const typename P::Buffers& buffers) {
  using Out = typename P::Out;
  const GroupedRegion region = regions[owners[blockIdx.x]];
  const GroupedTile tile(region);
  Out* const product = reinterpret_cast<Out*>(shared_memory());
  u32 pitch = 0;
  if (region.terms > 0) pitch = P::Shapes::template multiply<P>(region, tile, terms, buffers);
  if (region.split_k > 1) {
    Out* const partials = static_cast<Out*>(buffers.buffers[P::kBuffers - 2]);
    u32* const arrivals = static_cast<u32*>(buffers.buffers[P::kBuffers - 1]);
    if (!join_partials<P::kThreads>(region, tile, product, pitch, partials, arrivals)) return;
  }

  const Epilogue<P> epilogue(alpha, beta);
  Out* const out =
      buffers.template at<Out>(region.out) + u64{tile.row} * region.out_pitch + tile.column;
  const auto out_at = [&](u32 row, u32 column) -> Out& {
    return out[u64{row} * region.out_pitch + column];
  };
  if (region.terms > 0) {
    for_each_element<P::kThreads>(tile, [&](u32 row, u32 column) {
      epilogue.store(out_at(row, column), product[row * pitch + column]);
    });
  } else if (!epilogue.keeps_out()) {
    for_each_element<P::kThreads>(
        tile, [&](u32 row, u32 column) { epilogue.store_empty_sum(out_at(row, column)); });
  }
}

}  // namespace tenferro
