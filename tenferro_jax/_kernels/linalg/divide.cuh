// Divide and conquer on tridiagonal and bidiagonal matrices, all levels in one launch.
//
// A node of the tree is a range of columns. It is halved between panels, and then within them, down
// to single columns. With its children solved, a node is a diagonal matrix changed by rank one:
// - A tridiagonal matrix adds z z^T for the entry between the children (Cuppen, 1981).
// - A bidiagonal node has one row less than columns, and so a null vector, which it keeps in its
//   last column. The row between the children becomes z. The whole matrix has a column of zeros
//   added, to give it that shape.
#pragma once

#include "linalg/load.cuh"
#include "linalg/panel_products.cuh"
#include "linalg/secular.cuh"

namespace tenferro {

struct Node {
  u32 begin, end, depth;

  TF_INLINE u32 width() const { return end - begin; }

  TF_INLINE u32 middle() const {
    const u32 panels = (width() + kPanel - 1) / kPanel;
    return begin + (panels > 1 ? (panels + 1) / 2 * kPanel : (width() + 1) / 2);
  }

  // The node that holds a column at a depth, or sooner the first that is at most `least` wide.
  TF_INLINE Node descended(u32 column, u32 deepest, u32 least) const {
    Node node = *this;
    for (; node.depth < deepest && node.width() > least; ++node.depth) {
      const u32 middle = node.middle();
      (column < middle ? node.end : node.begin) = middle;
    }
    return node;
  }
};

// Values descend in magnitude, with the positive first of two. But eigenvalues ascend, unless only
// some get vectors. For a half-warp.
template <bool IsSvd>
TF_INLINE u32 rank_of(const Spectrum& spectrum, u32 column) {
  const u32 side = spectrum.side;
  const bool ascends = !IsSvd && spectrum.kept % side == 0;
  // By their bits, so that the ranks are distinct whatever the values are.
  return descending_rank(min(column, side - 1), side, [&](u32 j) {
    const u64 bits = from_bits<u64>(spectrum.values()[j]), is_negative = bits >> 63;
    if (ascends) return is_negative ? bits : ~bits << 1 >> 1;
    return bits << 1 | !is_negative;
  });
}

constexpr u32 kChunk = 128;  // Of the children's vectors, in one product.

struct DivideScratch {
  double weights[kChunk][kFactorPitch<double, kPanel>];
  Spectrum spectrum;  // From registers, the addresses of all its lists would be kept there too.
  u32 ticket;
};

// The phases of a merge, for the half-warp of one column. Each phase reads what the one before has
// written for the whole node. An empty node stands for a column that takes no part.
template <bool IsSvd>
struct Merge {
  const Spectrum& spectrum;
  const Node node;
  const u32 column;
  const u32 begin = node.begin, end = node.end, middle = node.middle(), own = column - begin;
  const u32 from = (node.depth + 1) % 2, to = node.depth % 2;
  const bool writes = begin < end && half_warp_lane() == 0;

  // What the children's vectors have in the rows on either side of the cut, times its entries.
  TF_INLINE double coupling(u32 i) const {
    const double beside = spectrum.beside()[middle - 1];
    if (i >= middle) return beside * spectrum.first_row(from)[i];
    return (IsSvd ? spectrum.diagonal()[middle - 1] : fabs(beside)) * spectrum.last_row(from)[i];
  }

  // The children's null vectors are rotated so that only the first is coupled.
  TF_INLINE bool is_null(u32 i) const { return IsSvd && (i == middle - 1 || i == end - 1); }
  TF_INLINE double null_coupling() const { return hypot(coupling(middle - 1), coupling(end - 1)); }

  TF_INLINE u32 count() const { return begin < end ? spectrum.counts()[begin] : 0; }

  TF_INLINE SecularEquation<IsSvd> equation(const double* z) const {
    return {spectrum.poles() + begin, z + begin, count()};
  }

  TF_INLINE Root root_of(u32 j) const {
    return {spectrum.origins()[begin + j], spectrum.offsets()[begin + j]};
  }

  // Gives the column a place: the coupled ones in ascending order, and then the deflated ones.
  TF_INLINE void deflate() const {
    const double* values = spectrum.values();
    double largest = 0, beside = 0;
    for (u32 i = begin + half_warp_lane(); i < end; i += kPanel) {
      largest = fmax(largest, fabs(values[i]));
    }
    if (begin < end) {
      beside = fabs(spectrum.beside()[middle - 1]);
      largest = fmax(largest, fmax(beside, IsSvd ? fabs(spectrum.diagonal()[middle - 1]) : 0));
    }
    const Scaling scaling{exponent_of(half_warp_max(largest))};
    const double inverse = scaling.applied(1.0);
    // The entry between two tridiagonal matrices is shared out between z and z^T.
    const double to_z = IsSvd ? 1 : rsqrt(beside * inverse);
    const auto z_of = [&](u32 i) { return coupling(i) * inverse * to_z; };
    const auto is_coupled = [&](u32 i) {
      return !is_null(i) && fabs(coupling(i)) * inverse > kEpsilon;
    };

    const bool is_own_coupled = begin < end && is_coupled(column);
    const double value = begin < end ? values[column] : 0;
    double coupled = 0, earlier = 0, squares = 0;
    for (u32 i = begin + half_warp_lane(); i < end; i += kPanel) {
      if (is_coupled(i)) {
        coupled += 1, squares += squared_magnitude(z_of(i));
        earlier += is_own_coupled && (i < column ? values[i] <= value : values[i] < value);
      } else {
        earlier += !is_own_coupled && !is_null(i) && i < column;
      }
    }
    coupled = half_warp_sum(coupled), squares = half_warp_sum(squares);
    u32 place = IsSvd + half_warp_sum(earlier) + (is_own_coupled ? 0 : coupled);
    if (!writes) return;

    const double length = IsSvd ? null_coupling() : 0;
    const double null_z = IsSvd ? fmax(length * inverse, kEpsilon) : 0;
    if (is_null(column)) place = column == end - 1 ? end - 1 - begin : 0;
    spectrum.places()[column] = place;
    spectrum.poles()[begin + place] = value * inverse;
    spectrum.z()[begin + place] = is_own_coupled ? z_of(column) : null_z;
    if (column > begin) return;
    spectrum.counts()[begin] = IsSvd + coupled;
    spectrum.units()[begin] = scaling.scale();
    spectrum.squared_norms()[begin] = fma(null_z, null_z, squares);
    const bool turns = length > 0x1p-1000;  // Subnormal numbers would not give a rotation.
    spectrum.cosines()[begin] = turns ? coupling(middle - 1) / length : 1;
    spectrum.sines()[begin] = turns ? coupling(end - 1) / length : 0;
  }

  // From here on the column is one of the result, with the value of its place.
  TF_INLINE void solve() const {
    const auto secular = equation(spectrum.z());
    const Root root = secular.root(own, spectrum.squared_norms()[begin]);
    if (!writes) return;
    spectrum.origins()[column] = root.origin, spectrum.offsets()[column] = root.offset;
    double value = own < secular.count ? secular.value(root) : secular.poles[own];
    value *= spectrum.units()[begin];
    // Alone, it need not be kept from zero. So a diagonal matrix gives its own entries.
    if (IsSvd && own == 0 && secular.count == 1) value = null_coupling();
    spectrum.values()[column] = value;
  }

  TF_INLINE void recompute_z() const {
    const double z = equation(spectrum.z()).exact_z(own, [&](u32 j) { return root_of(j); });
    if (writes) spectrum.exact_z()[column] = z;
  }

  // The column's vector in terms of the children's, before it is normalised.
  TF_INLINE auto vector(bool is_left) const {
    const auto secular = equation(spectrum.exact_z());
    const bool is_root = own < secular.count;
    const Root root = is_root ? root_of(own) : Root{};
    return [=](u32 i) -> double {
      if (begin == end) return i == column;
      if (i < begin || i >= end) return 0;
      const bool is_rotated = !is_left && is_null(i);
      const u32 place = is_rotated ? 0 : spectrum.places()[i];
      double entry = place == own;
      if (is_root && place < secular.count) {
        entry = secular.z[place] / secular.distance(place, root);
        if (is_left) entry = place == 0 ? -1 : entry * secular.pole(place);
      }
      if (!is_rotated) return entry;
      const double cosine = spectrum.cosines()[begin], sine = spectrum.sines()[begin];
      if (column == end - 1) return i < middle ? -sine : cosine;
      return entry * (i < middle ? cosine : sine);
    };
  }

  // The factor that normalises it. It also finds the outer rows for the next merge.
  TF_INLINE double normalise(bool is_left) const {
    const auto entries = vector(is_left);
    double squares = 0, first = 0, last = 0;
#pragma unroll 2
    for (u32 i = begin + half_warp_lane(); i < end; i += kPanel) {
      const double entry = entries(i);
      squares = fma(entry, entry, squares);
      if (i < middle) first = fma(entry, spectrum.first_row(from)[i], first);
      if (i >= middle) last = fma(entry, spectrum.last_row(from)[i], last);
    }
    squares = half_warp_sum(squares), first = half_warp_sum(first), last = half_warp_sum(last);
    const double factor = own < count() ? 1 / sqrt(squares) : 1;
    if (writes && !is_left) {
      spectrum.first_row(to)[column] = first * factor,
      spectrum.last_row(to)[column] = last * factor;
    }
    return factor;
  }

  // Whether any of the block's columns does. Only the root knows which values are kept.
  TF_INLINE bool needs_vectors(Node span) const {
    if (spectrum.kept == 0) return false;
    if (span.depth > 0 || spectrum.kept == spectrum.side) return true;
    return __syncthreads_or(rank_of<IsSvd>(spectrum, column) < spectrum.kept);
  }

  // The block multiplies the children's vectors by its panel's. `span` holds all of their nodes.
  TF_INLINE void multiply(bool is_left, Node span, DivideScratch& scratch) const {
    const double factor = normalise(is_left);
    if (!needs_vectors(span)) return;
    const u32 cut = span.width() > kPanel ? span.middle() : span.end;
    for (u32 chunk = span.begin, depth; chunk < span.end; chunk += depth) {
      const u32 top = chunk < cut ? span.begin : cut, bottom = chunk < cut ? cut : span.end;
      depth = min(kChunk, (bottom - chunk + kPanel - 1) / kPanel * kPanel);
      const auto entries = vector(is_left);
      bool is_needed = chunk == top;  // Deflation leaves many chunks all zero.
#pragma unroll 1
      for (u32 k = half_warp_lane(); k < depth; k += kPanel) {
        const double weight = entries(chunk + k) * factor;
        scratch.weights[k][half_warp()] = weight, is_needed |= weight != 0;
      }
      if (!__syncthreads_or(is_needed)) continue;
      const Columns<double> children = spectrum.vectors(is_left, (span.depth + 1) % 2);
      const Columns<double> result =
          spectrum.vectors(is_left, span.depth % 2).panel(column / kPanel);
      for (u32 row = top + threadIdx.x / 32 * kPanel; row < bottom; row += kPanelWarps * kPanel) {
        multiply_rows([&](u32 k) { return LeftTile<double>::at(children, row, chunk + k); },
                      scratch.weights, depth, chunk > top, result, row);
      }
      __syncthreads();
    }
  }

  static constexpr u32 kPhases = 4;

  TF_INLINE void run(u32 phase, Node span, DivideScratch& scratch) const {
    if (phase == 0) deflate();
    if (phase == 1) solve();
    if (phase == 2) recompute_z();
#pragma unroll 1
    for (u32 is_left = 0; phase == 3 && is_left <= IsSvd; ++is_left)
      multiply(is_left, span, scratch);
  }
};

// Every column of the block's panel becomes a leaf, for both parities of depth.
template <bool IsSvd>
TF_INLINE void plant_leaves(const Spectrum& spectrum, u32 top) {
  const u32 column = top + half_warp(), row = top + half_warp_lane();
  for (u32 parity = 0; parity < 2; ++parity) {
    for (u32 are_left = 0; spectrum.kept > 0 && are_left <= IsSvd; ++are_left) {
      spectrum.vectors(are_left, parity)(row, column) = row == column;
    }
    if (row == top) spectrum.first_row(parity)[column] = spectrum.last_row(parity)[column] = 1;
  }
  if (row > top || column >= spectrum.order) return;
  const double* beside = spectrum.beside();
  const double before = column > 0 ? fabs(beside[column - 1]) : 0;
  spectrum.values()[column] =
      IsSvd ? 0 : spectrum.diagonal()[column] - before - fabs(beside[column]);
}

// A task is a panel, and has a ticket for each round: the levels within the panel, each phase of
// each level above, and the sorting. Tickets follow the rounds' order, so a block waits only for
// blocks that have started. `counters` starts at zero, and holds the next ticket and how many of
// each matrix's are done.
template <class P>
TF_INLINE void divide_and_conquer(const Matrix* matrices, const Task* panels,
                                  typename P::Working* workspace, u32* counters, u32 tasks) {
  constexpr bool kIsSvd = P::kKind == kSvd;
  constexpr u32 kPhases = Merge<kIsSvd>::kPhases, kLevelsInPanel = 4;
  static_assert(sizeof(DivideScratch) <= P::kScratchBytes);
  auto& scratch = *reinterpret_cast<DivideScratch*>(shared_memory());
  if (threadIdx.x == 0) scratch.ticket = atomicAdd(counters, 1u);
  __syncthreads();
  const u32 round = scratch.ticket / tasks;
  const auto job =
      Job<typename P::Working>::numbered(scratch.ticket % tasks, matrices, panels, workspace);
  const u32 count = (job.spectrum().order + kPanel - 1) / kPanel, levels = 32 - __clz(count - 1);
  if (round > kPhases * levels + 1) return;
  u32* const done = counters + 1 + job.matrix_number();
  if (threadIdx.x == 0) scratch.spectrum = job.spectrum(), acquire_wait(done, round * count);
  __syncthreads();

  const Spectrum& spectrum = scratch.spectrum;
  const u32 top = job.index * kPanel, column = top + half_warp();
  if (round > kPhases * levels) {
    const u32 rank = rank_of<kIsSvd>(spectrum, column);
    if (half_warp_lane() == 0 && column < spectrum.side) spectrum.sorted()[rank] = column;
    return;
  }
  if (round == 0) plant_leaves<kIsSvd>(spectrum, top);

  const u32 depth = round == 0 ? levels : levels - 1 - (round - 1) / kPhases;
  const Node span = Node{0, spectrum.order, 0}.descended(top, depth, kPanel);
  const u32 steps = round == 0 ? kLevelsInPanel * kPhases : span.width() > kPanel;
  for (u32 step = 0; step < steps; ++step) {
    const u32 below = round == 0 ? kLevelsInPanel - 1 - step / kPhases : 0;
    Node node = span.descended(column, span.depth + below, 1);
    if (node.width() == 1 || column >= span.end) node.end = node.begin;
    __syncthreads();
    Merge<kIsSvd>{spectrum, node, column}.run((round == 0 ? step : round - 1) % kPhases,
                                              {span.begin, span.end, span.depth + below}, scratch);
  }
  __syncthreads();
  if (threadIdx.x == 0) release_increment(done);
}

}  // namespace tenferro
