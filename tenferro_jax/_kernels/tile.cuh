// Moving one tile of a tensor between global and shared memory.
//
// A tile is a box of the index space. The block walks it in the tensor's own memory order, so
// neighbouring threads touch neighbouring addresses. A walk W provides:
//   kThreads, kSteps   each of the first kThreads threads visits one element at each step
//   Origin             (tile, slice) -> the tile's offset in the tensor
//   Global, Shared     (thread, step) -> the element's offset from the origin, and in the copy
//   TileEdges          axes on which the walk overshoots the tile
//   TensorEdges        axes on which the last tile overshoots the tensor
// `tile` counts the tiles of the result; `slice` counts the tiles of a sum.
#pragma once

#include "index_map.cuh"

namespace tenferro {

struct Place {
  u32 tile, slice;
};

// One axis: tiles begin at Start(tile, slice), elements lie at Coordinate(thread, step) in them.
template <u64 Extent, class Start, class Coordinate>
struct Edge {
  static TF_INLINE bool contains(Place place, u32 step) {
    const u64 left = Extent - Start::First::at(place.tile) - Start::Second::at(place.slice);
    constexpr u32 kFar = 1u << 31;
    return Coordinate::at(threadIdx.x, step) < (left < kFar ? static_cast<u32>(left) : kFar);
  }
};

template <class... Each>
struct Edges {
  static TF_INLINE bool contain([[maybe_unused]] Place place, [[maybe_unused]] u32 step) {
    return (Each::contains(place, step) && ...);
  }
};

// Calls visit(element in global memory, offset in shared memory, whether the element exists).
template <class W, class T, class Visit>
TF_INLINE void walk_tile(T* tensor, Place place, Visit visit) {
  if (threadIdx.x >= W::kThreads) return;
  T* const first = tensor + W::Origin::First::at(place.tile) + W::Origin::Second::at(place.slice) +
                   W::Global::First::at(threadIdx.x);
#pragma unroll
  for (u32 step = 0; step < W::kSteps; ++step) {
    if (!W::TileEdges::contain(place, step)) continue;
    visit(first + W::Global::Second::at(step), W::Shared::at(threadIdx.x, step),
          W::TensorEdges::contain(place, step));
  }
}

// Starts loading a tile. What lies outside the tensor becomes zero.
template <class W, bool WholeLines = false, class T>
TF_INLINE void load_tile(T* copy, const T* tensor, Place place) {
  walk_tile<W>(tensor, place, [&](const T* element, u32 offset, bool exists) {
    copy_async<WholeLines>(copy + offset, element, exists);
  });
}

// Calls store(element of the tensor, its value in the copy) for every element of a tile.
template <class W, class T, class Store>
TF_INLINE void store_tile(T* tensor, const T* copy, Place place, Store store) {
  walk_tile<W>(tensor, place, [&](T* element, u32 offset, bool exists) {
    if (exists) store(*element, copy[offset]);
  });
}

}  // namespace tenferro
