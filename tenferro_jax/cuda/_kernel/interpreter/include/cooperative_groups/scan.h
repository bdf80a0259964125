#pragma once

#include "reduce.h"

namespace cooperative_groups {

template <unsigned Size, class Parent, class T, class Join = plus<T>>
T inclusive_scan(const thread_block_tile<Size, Parent>& tile, T value, Join join = {}) {
  for (unsigned step = 1; step < Size; step *= 2) {
    const T before = tile.shfl_up(value, step);
    if (tile.thread_rank() >= step) value = join(value, before);
  }
  return value;
}

template <unsigned Size, class Parent, class T, class Join = plus<T>>
T exclusive_scan(const thread_block_tile<Size, Parent>& tile, T value, Join join = {}) {
  const T before = tile.shfl_up(inclusive_scan(tile, value, join), 1);
  return tile.thread_rank() ? before : T{};
}

}  // namespace cooperative_groups
