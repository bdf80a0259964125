// Has the compiler write a kernel's parameter types into its cubin, as a table of integers that
// signature.py reads. Every name is prefixed, because the user's macros apply here too.
#pragma once

struct __half;
struct __nv_bfloat16;

namespace tenferro_reflection {

enum tenferro_kind : int {
  tenferro_opaque,
  tenferro_bool,
  tenferro_signed,
  tenferro_unsigned,
  tenferro_float,
  tenferro_bfloat,
  tenferro_complex,
  tenferro_char,
};

template <class...>
using tenferro_if_valid = void;

// A number, or a vector of numbers of `tenferro_width` bytes each.
template <tenferro_kind tenferro_K, int tenferro_W>
struct tenferro_is {
  static constexpr int tenferro_code = tenferro_K, tenferro_width = tenferro_W;
};

template <class tenferro_T>
struct tenferro_number : tenferro_is<tenferro_opaque, 0> {};

#define TENFERRO_NUMBER(tenferro_T, tenferro_K, tenferro_W) \
  template <>                                               \
  struct tenferro_number<tenferro_T> : tenferro_is<tenferro_K, tenferro_W> {}
TENFERRO_NUMBER(bool, tenferro_bool, 1);
TENFERRO_NUMBER(char, tenferro_char, 1);
TENFERRO_NUMBER(signed char, tenferro_signed, 1);
TENFERRO_NUMBER(short, tenferro_signed, 2);
TENFERRO_NUMBER(int, tenferro_signed, 4);
TENFERRO_NUMBER(long, tenferro_signed, 8);
TENFERRO_NUMBER(long long, tenferro_signed, 8);
TENFERRO_NUMBER(unsigned char, tenferro_unsigned, 1);
TENFERRO_NUMBER(unsigned short, tenferro_unsigned, 2);
TENFERRO_NUMBER(unsigned, tenferro_unsigned, 4);
TENFERRO_NUMBER(unsigned long, tenferro_unsigned, 8);
TENFERRO_NUMBER(unsigned long long, tenferro_unsigned, 8);
TENFERRO_NUMBER(__half, tenferro_float, 2);
TENFERRO_NUMBER(__nv_bfloat16, tenferro_bfloat, 2);
TENFERRO_NUMBER(float, tenferro_float, 4);
TENFERRO_NUMBER(double, tenferro_float, 8);
#undef TENFERRO_NUMBER

template <class tenferro_T, class tenferro_Part>
__device__ tenferro_is<tenferro_number<tenferro_Part>::tenferro_code == tenferro_float &&
                               sizeof(tenferro_Part) >= 4 &&
                               sizeof(tenferro_T) == 2 * sizeof(tenferro_Part)
                           ? tenferro_complex
                           : tenferro_opaque,
                       sizeof(tenferro_T)> tenferro_complex_of(const tenferro_T&,
                                                               const tenferro_Part&);

template <class tenferro_T, bool = __is_enum(tenferro_T)>
struct tenferro_enum {};
template <class tenferro_T>
struct tenferro_enum<tenferro_T, true> {
  using tenferro_type = __underlying_type(tenferro_T);
};

// Classes are recognised by their members; the overload with the nearest rank wins.
template <int tenferro_N>
struct tenferro_rank : tenferro_rank<tenferro_N - 1> {};
template <>
struct tenferro_rank<0> {};

template <class tenferro_T>  // the complex classes of libcu++ and Thrust
__device__ auto tenferro_classify(tenferro_T* tenferro_v, tenferro_rank<4>)
    -> decltype(tenferro_complex_of(*tenferro_v, tenferro_v->imag()));
template <class tenferro_T>
__device__ auto tenferro_classify(tenferro_T* tenferro_v, tenferro_rank<3>)
    -> decltype(tenferro_complex_of(*tenferro_v, tenferro_v->im));
template <class tenferro_T>
__device__ auto tenferro_classify(tenferro_T*, tenferro_rank<2>)
    -> tenferro_number<typename tenferro_enum<tenferro_T>::tenferro_type>;
template <class tenferro_T>
__device__ tenferro_number<tenferro_T> tenferro_classify(tenferro_T*, tenferro_rank<0>);

// CUDA's own vectors. A user's struct with an `x` may hold anything else besides.
#define TENFERRO_VECTOR(tenferro_V) \
  template <>                       \
  struct tenferro_number<tenferro_V> : tenferro_number<decltype(tenferro_V::x)> {};
#define TENFERRO_VECTORS(tenferro_V) \
  TENFERRO_VECTOR(tenferro_V##2) TENFERRO_VECTOR(tenferro_V##3) TENFERRO_VECTOR(tenferro_V##4)
#pragma nv_diagnostic push
#pragma nv_diag_suppress 1215, 1444  // CUDA 13 deprecates the widest ones
TENFERRO_VECTORS(char)
TENFERRO_VECTORS(uchar)
TENFERRO_VECTORS(short)
TENFERRO_VECTORS(ushort)
TENFERRO_VECTORS(int)
TENFERRO_VECTORS(uint)
TENFERRO_VECTORS(longlong)
TENFERRO_VECTORS(ulonglong)
TENFERRO_VECTORS(float)
TENFERRO_VECTORS(double)
#pragma nv_diagnostic pop
#undef TENFERRO_VECTORS
#undef TENFERRO_VECTOR

// A value's type, or a pointer's target. The primary template is for void and incomplete types.
template <class tenferro_T, bool tenferro_Const, class = void>
struct tenferro_target : tenferro_is<tenferro_opaque, 0> {
  static constexpr int tenferro_const = tenferro_Const, tenferro_size = 0, tenferro_alignment = 1;
};
template <class tenferro_T, bool tenferro_Const>
struct tenferro_target<tenferro_T, tenferro_Const, tenferro_if_valid<char[sizeof(tenferro_T)]>>
    : decltype(tenferro_classify(static_cast<tenferro_T*>(nullptr), tenferro_rank<4>())) {
  static constexpr int tenferro_const = tenferro_Const, tenferro_size = sizeof(tenferro_T),
                       tenferro_alignment = alignof(tenferro_T);
};

// Strips qualifiers and array extents.
template <class tenferro_T>
struct tenferro_bare : tenferro_target<tenferro_T, false> {};
template <class tenferro_T>
struct tenferro_bare<const tenferro_T> : tenferro_target<tenferro_T, true> {};
template <class tenferro_T>
struct tenferro_steady : tenferro_bare<tenferro_T> {};
template <class tenferro_T>
struct tenferro_steady<volatile tenferro_T> : tenferro_bare<tenferro_T> {};
template <class tenferro_T>
struct tenferro_element : tenferro_steady<tenferro_T> {};
template <class tenferro_T, unsigned long tenferro_N>
struct tenferro_element<tenferro_T[tenferro_N]> : tenferro_element<tenferro_T> {};

template <class tenferro_T>
struct tenferro_parameter : tenferro_element<tenferro_T> {
  static constexpr int tenferro_pointer = false;
};
template <class tenferro_T>
struct tenferro_parameter<tenferro_T*> : tenferro_element<tenferro_T> {
  static constexpr int tenferro_pointer = true;
};

// A row for each parameter, after one that keeps the table from being empty or all zeros.
template <class... tenferro_Ps>
struct tenferro_table {
  int tenferro_rows[1 + sizeof...(tenferro_Ps)][6] = {
      {1},
      {tenferro_Ps::tenferro_pointer, tenferro_Ps::tenferro_const, tenferro_Ps::tenferro_code,
       tenferro_Ps::tenferro_width, tenferro_Ps::tenferro_size,
       tenferro_Ps::tenferro_alignment}...};
};

template <class... tenferro_Ts>
__device__ tenferro_table<tenferro_parameter<tenferro_Ts>...> tenferro_describe(
    void (*)(tenferro_Ts...));

}  // namespace tenferro_reflection
