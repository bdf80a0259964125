#pragma once

#define SHIM_INTEGERS(bits)                     \
  using int##bits##_t = __INT##bits##_TYPE__;   \
  using uint##bits##_t = __UINT##bits##_TYPE__; \
  namespace std {                               \
  using ::int##bits##_t, ::uint##bits##_t;      \
  }
SHIM_INTEGERS(8)
SHIM_INTEGERS(16)
SHIM_INTEGERS(32)
SHIM_INTEGERS(64)

using intptr_t = __INTPTR_TYPE__;
using uintptr_t = __UINTPTR_TYPE__;
namespace std {
using ::intptr_t, ::uintptr_t;
}

#define INT8_MAX __INT8_MAX__
#define INT16_MAX __INT16_MAX__
#define INT32_MAX __INT32_MAX__
#define INT64_MAX __INT64_MAX__
#define INT8_MIN (-INT8_MAX - 1)
#define INT16_MIN (-INT16_MAX - 1)
#define INT32_MIN (-INT32_MAX - 1)
#define INT64_MIN (-INT64_MAX - 1)
#define UINT8_MAX __UINT8_MAX__
#define UINT16_MAX __UINT16_MAX__
#define UINT32_MAX __UINT32_MAX__
#define UINT64_MAX __UINT64_MAX__
#define SIZE_MAX __SIZE_MAX__
