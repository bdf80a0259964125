// Copies many strided boxes in one launch: packs, unpacks and permutes the blocks of a tensor. With
// P::kIsWeighted, each box has a coefficient. With P::kAdds too, a destination is a sum of boxes.
//
// A thread moves a short strand of elements along one axis. That is the axis along which the source
// is contiguous, if it is not the result's too, and neighbouring threads follow the result's order.
// So both sides are accessed in whole sectors.
#pragma once

#include "core/buffer_list.cuh"

namespace tenferro {

struct MoveAxis {
  u64 extent, source_stride, result_stride;
};

// A column of the MoveTable: the number of moves, their rank, and then a row for each field.
class Move {
 public:
  TF_INLINE Move(const u64* table, u32 number)
      : fields_(table + 2 + number), pitch_(table[0]), rank_(table[1]) {}

  TF_INLINE u64 first_warp() const { return field(0); }
  TF_INLINE u64 warps() const { return field(1); }
  TF_INLINE u32 terms() const { return field(2); }  // This move, and those that follow it.
  TF_INLINE double coefficient() const { return from_bits<double>(field(3)); }
  TF_INLINE u64 source() const { return field(4); }
  TF_INLINE u64 result() const { return field(5); }

  // The result's innermost axis comes first.
  TF_INLINE u32 rank() const { return rank_; }
  TF_INLINE MoveAxis axis(u32 i) const {
    return i < rank_ ? MoveAxis{field(6 + 3 * i), field(7 + 3 * i), field(8 + 3 * i)}
                     : MoveAxis{1, 0, 0};
  }

 private:
  TF_INLINE u64 field(u32 row) const { return fields_[u64{row} * pitch_]; }

  const u64* fields_;
  u32 pitch_, rank_;
};

// How a box is cut into strands.
template <u32 Length>
struct Strands {
  u32 axis;
  u64 extent;       // Of that axis.
  u64 interleaved;  // If it is the result's innermost, the strands along it. Else 0.
  u64 count;

  TF_INLINE explicit Strands(const Move& move) {
    const u32 none = move.rank();
    u32 inner = none, contiguous = none, longest = none;
    u64 size = 1, least_stride = ~0ull, most_extent = 1;
    for (u32 i = 0; i < move.rank(); ++i) {
      const MoveAxis own = move.axis(i);
      size *= own.extent;
      if (own.extent == 1) continue;
      if (own.source_stride < least_stride) least_stride = own.source_stride, contiguous = i;
      if (inner == none) {
        inner = i;
      } else if (own.extent > most_extent) {
        most_extent = own.extent, longest = i;
      }
    }
    const bool is_long = move.axis(inner).extent >= 16 * Length || longest == none;
    axis = contiguous != inner || is_long ? contiguous : longest;
    extent = move.axis(axis).extent;
    const u64 along = (extent + Length - 1) / Length;
    interleaved = axis == inner ? along : 0;
    count = size / extent * along;
  }
};

// Where one strand lies.
struct Strand {
  u64 source, result;  // The addresses at coordinate 0 of its axis.
  u64 first, gap;
  MoveAxis axis;

  template <u32 Length>
  TF_INLINE Strand(const Move& move, const Strands<Length>& strands, u64 index)
      : source(move.source()), result(move.result()), axis(move.axis(strands.axis)) {
    const auto take = [&](u64 extent) {
      const u64 coordinate = index % extent;
      index /= extent;
      return coordinate;
    };
    first = strands.interleaved ? take(strands.interleaved) : 0;
    for (u32 i = 0; i < move.rank(); ++i) {
      const MoveAxis other = move.axis(i);
      if (i == strands.axis || other.extent == 1) continue;
      const u64 coordinate = take(other.extent);
      source += coordinate * other.source_stride;
      result += coordinate * other.result_stride;
    }
    first += index * Length;
    gap = strands.interleaved ? strands.interleaved : 1;
  }

  // Calls visit(i, coordinate) for each of its elements.
  template <u32 Length, class Visit>
  TF_INLINE void for_each(Visit visit) const {
#pragma unroll
    for (u32 i = 0; i < Length; ++i) {
      if (first + i * gap < axis.extent) visit(i, first + i * gap);
    }
  }
};

template <class P>
TF_INLINE void move_blocks(const u32* owners, const u64* table,
                           const typename P::Buffers& buffers) {
  using T = typename P::Element;
  constexpr u32 kLength = P::kStrand;
  const u64 thread = u64{blockIdx.x} * P::kThreads + threadIdx.x;
  const u32 number = owners[thread / 32];
  const Move move(table, number);
  const Strands<kLength> strands(move);

#pragma unroll 1
  for (u64 index = thread - 32 * move.first_warp(); index < strands.count;
       index += 32 * move.warps()) {
    const Strand strand(move, strands, index);
    T values[kLength];
    if constexpr (P::kAdds) {
      strand.for_each<kLength>([&](u32 i, u64) { values[i] = negative_zero<T>(); });
      for (u32 term = 0; term < move.terms(); ++term) {
        const Move own(table, number + term);
        const Strand part(own, strands, index);
        const T* const source = buffers.template at<const T>(part.source);
        const auto coefficient = static_cast<typename P::Real>(own.coefficient());
        part.for_each<kLength>([&](u32 i, u64 at) {
          multiply_add(values[i], coefficient, source[at * part.axis.source_stride]);
        });
      }
    } else {
      const T* const source = buffers.template at<const T>(strand.source);
      strand.for_each<kLength>(
          [&](u32 i, u64 at) { values[i] = source[at * strand.axis.source_stride]; });
      if constexpr (P::kIsWeighted) {
        const auto coefficient = static_cast<typename P::Real>(move.coefficient());
        strand.for_each<kLength>([&](u32 i, u64) {
          const T value = values[i];
          values[i] = negative_zero<T>();
          multiply_add(values[i], coefficient, value);
        });
      }
    }
    T* const result = buffers.template at<T>(strand.result);
    strand.for_each<kLength>(
        [&](u32 i, u64 at) { result[at * strand.axis.result_stride] = values[i]; });
  }
}

}  // namespace tenferro
