// What comes before a user's kernel: CUDA's built-ins, and what translate.py turns its source into.
#include "builtins.h"
#include "checks.h"

extern "C" int printf(const char* format, ...);

inline long long clock64() { return shim_clock(); }
inline long clock() { return shim_clock(); }

namespace shim {

struct DynamicShared {
  template <class T>
  operator T*() const {
    return static_cast<T*>(shim_dynamic_shared());
  }
};

template <class T>
constexpr size_t kItemsize = sizeof(T);
template <class T, size_t N>
constexpr size_t kItemsize<T[N]> = kItemsize<T>;

template <class T>
T& shared(T& declared, const char* name) {
  return *static_cast<T*>(shim_static_shared(&declared, sizeof(T), kItemsize<T>, name));
}

// The sanitizer leaves these two to its own library, which we do not load.
inline void* checked_memcpy(void* to, const void* from, size_t bytes) {
  shim_check(from, bytes, false), shim_check(to, bytes, true);
  return __builtin_memcpy(to, from, bytes);
}

inline void* checked_memset(void* to, int value, size_t bytes) {
  shim_check(to, bytes, true);
  return __builtin_memset(to, value, bytes);
}

}  // namespace shim

#define memcpy shim::checked_memcpy
#define memset shim::checked_memset
#define SHIM_IGNORED(...)
#define SHIM_ASM(...)                                                                          \
  shim_fail("reaches inline PTX on line %d of %s, which the interpreter cannot run", __LINE__, \
            __FILE__)
#define SHIM_FAILED(condition) \
  shim_fail("fails the assertion `%s`, on line %d of %s", condition, __LINE__, __FILE__)
