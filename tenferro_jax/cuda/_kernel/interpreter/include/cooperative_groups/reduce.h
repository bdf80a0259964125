#pragma once

#include "../cooperative_groups.h"

namespace cooperative_groups {

#define SHIM_FUNCTOR(name, value)                  \
  template <class T>                               \
  struct name {                                    \
    T operator()(T a, T b) const { return value; } \
  };
SHIM_FUNCTOR(plus, a + b)
SHIM_FUNCTOR(less, b < a ? b : a)
SHIM_FUNCTOR(greater, a < b ? b : a)
SHIM_FUNCTOR(bit_and, (a & b))
SHIM_FUNCTOR(bit_or, a | b)
SHIM_FUNCTOR(bit_xor, a ^ b)

template <unsigned Size, class Parent, class T, class Join>
T reduce(const thread_block_tile<Size, Parent>& tile, T value, Join join) {
  for (unsigned step = Size / 2; step; step /= 2) value = join(value, tile.shfl_xor(value, step));
  return value;
}

}  // namespace cooperative_groups
