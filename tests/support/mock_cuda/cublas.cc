// A stand-in for cuBLASLt and for cuBLAS's classic GEMM, as their manual defines them. The tests
// set its version and the algorithms that its heuristic offers, and read back what ran.
#include <complex>
#include <cstdint>
#include <cstring>

#include "runtime.h"

namespace {

constexpr int kSuccess = 0, kInvalidValue = 7, kNotSupported = 15;
constexpr int kF32 = 0, kF64 = 1, kF16 = 2, kC64 = 4, kBF16 = 14, kTf32 = 77;

// Attributes lie at the numbers that cublasLt.h gives them.
struct Descriptor {
  int64_t attributes[16] = {};
  int type = 0, compute = 0;
  int64_t rows = 0, columns = 0, leading = 0;
};

struct Algorithm {
  int32_t id, split_k, alignment, workspace_bytes, needs_full_precision;
};

struct HeuristicResult {
  uint64_t algo[8];
  size_t workspace_bytes;
  int state;
  float waves;
  int reserved[4];
};

struct Matrix {
  const void* data;
  int operation;
  int64_t leading, batch_stride;
  int type;

  bool is_half() const { return type == kF16 || type == kBF16; }

  template <class T>
  T& at(int64_t batch, int64_t row, int64_t column) const {
    if (operation != 0) std::swap(row, column);
    return ((T*)data)[batch * batch_stride + column * leading + row];
  }
};

template <class T>
T Element(const Matrix& matrix, int64_t batch, int64_t row, int64_t column) {
  if (matrix.is_half()) {
    const uint16_t half = matrix.at<uint16_t>(batch, row, column);
    const uint32_t bits = uint32_t{half} << 16;
    float value;
    std::memcpy(&value, &bits, sizeof value);
    return matrix.type == kF16 ? shim_widen(half, 10) : value;
  }
  const T value = matrix.at<T>(batch, row, column);
  if constexpr (std::is_floating_point_v<T>) {
    return value;
  } else {
    return matrix.operation == 2 ? std::conj(value) : value;
  }
}

uint16_t Rounded(float value, int type) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return type == kF16 ? shim_narrow(value, 10) : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <class T>
void Multiply(int64_t m, int64_t n, int64_t k, int64_t batches, const void* alpha, Matrix a,
              Matrix b, const void* beta, Matrix c) {
  const T scale = *static_cast<const T*>(alpha), keep = *static_cast<const T*>(beta);
  for (int64_t batch = 0; batch < batches; ++batch) {
    for (int64_t column = 0; column < n; ++column) {
      for (int64_t row = 0; row < m; ++row) {
        T sum = 0;
        for (int64_t i = 0; i < k; ++i) {
          sum += Element<T>(a, batch, row, i) * Element<T>(b, batch, i, column);
        }
        sum = scale * sum + (keep == T(0) ? T(0) : keep * Element<T>(c, batch, row, column));
        if (c.is_half()) {
          c.at<uint16_t>(batch, row, column) = Rounded(std::real(sum), c.type);
        } else {
          c.at<T>(batch, row, column) = sum;
        }
      }
    }
  }
}

auto MultiplyFor(int type) {
  if (type == kF32 || type == kF16 || type == kBF16) return Multiply<float>;
  if (type == kF64) return Multiply<double>;
  return type == kC64 ? Multiply<std::complex<float>> : Multiply<std::complex<double>>;
}

int Set(Descriptor* descriptor, int attribute, const void* value, size_t bytes) {
  std::memcpy(&descriptor->attributes[attribute], value, bytes);
  return kSuccess;
}

int Create(Descriptor** out, Descriptor value = {}) {
  return *out = new Descriptor(value), kSuccess;
}
int Destroy(Descriptor* descriptor) { return delete descriptor, kSuccess; }

}  // namespace

extern "C" {

size_t mock_version = 131000;
Algorithm mock_algorithms[8] = {{1, 1, 1, 0, 0}};  // best first, up to an id of 0
Algorithm mock_last_algorithm;
int mock_scalars_were_in_workspace, mock_classic_calls, mock_reduction_schemes, mock_math_mode;

size_t cublasLtGetVersion() { return mock_version; }
const char* cublasLtGetStatusName(int) { return "CUBLAS_STATUS_MOCK"; }
const char* cublasLtGetStatusString(int) { return "mock error"; }
int cublasLtCreate(Descriptor** handle) { return Create(handle); }
int cublasLtMatmulPreferenceCreate(Descriptor** preference) { return Create(preference); }
int cublasLtMatmulDescCreate(Descriptor** desc, int compute, int type) {
  return type == kF16 || type == kBF16 ? kNotSupported : Create(desc, {{}, type, compute});
}
int cublasLtMatrixLayoutCreate(Descriptor** layout, int type, int64_t rows, int64_t columns,
                               int64_t leading) {
  return leading < rows ? kInvalidValue : Create(layout, {{}, type, 0, rows, columns, leading});
}

#define DESTROYS(name) \
  int name(Descriptor* descriptor) { return Destroy(descriptor); }
#define SETS(name)                                                            \
  int name(Descriptor* descriptor, int attribute, void* value, size_t size) { \
    return Set(descriptor, attribute, value, size);                           \
  }
DESTROYS(cublasLtDestroy)
DESTROYS(cublasLtMatmulDescDestroy)
DESTROYS(cublasLtMatrixLayoutDestroy)
DESTROYS(cublasLtMatmulPreferenceDestroy)
SETS(cublasLtMatmulDescSetAttribute)
SETS(cublasLtMatrixLayoutSetAttribute)
SETS(cublasLtMatmulPreferenceSetAttribute)

int cublasLtMatmulAlgoGetHeuristic(void*, Descriptor* desc, void*, void*, void*, void*,
                                   Descriptor* preference, int wanted, HeuristicResult* results,
                                   int* found) {
  *found = 0;
  mock_reduction_schemes = preference->attributes[3];
  for (const Algorithm* each = mock_algorithms; each->id != 0 && *found < wanted; ++each) {
    bool suits = each->workspace_bytes <= preference->attributes[1];
    for (const int i : {5, 6, 7, 8}) suits &= each->alignment <= preference->attributes[i];
    suits &= !(each->needs_full_precision && desc->compute == kTf32);
    if (suits) std::memcpy(results[(*found)++].algo, each, sizeof *each);
  }
  return *found > 0 ? kSuccess : kNotSupported;
}

int cublasLtMatmulAlgoConfigGetAttribute(const Algorithm* algo, int attribute, int32_t* value,
                                         size_t, size_t*) {
  *value = attribute == 0 ? algo->id : algo->split_k;
  return attribute == 0 || attribute == 2 ? kSuccess : kInvalidValue;
}

int cublasLtMatmul(void*, Descriptor* desc, const char* alpha, const void* a, Descriptor* a_layout,
                   const void* b, Descriptor* b_layout, const char* beta, const void* c,
                   Descriptor*, void* d, Descriptor* d_layout, const Algorithm* algo,
                   const char* workspace, size_t, void*) {
  const uintptr_t addresses = uintptr_t(a) | uintptr_t(b) | uintptr_t(d);
  if (c != d || addresses % algo->alignment != 0) return kInvalidValue;
  mock_last_algorithm = *algo;
  mock_scalars_were_in_workspace = alpha == workspace - 512 && beta == workspace - 256;

  const auto matrix = [](const void* data, int operation, const Descriptor* layout) {
    return Matrix{data, operation, layout->leading, layout->attributes[6], layout->type};
  };
  const int trans_a = desc->attributes[3], trans_b = desc->attributes[4];
  MultiplyFor(desc->type)(d_layout->rows, d_layout->columns,
                          trans_a ? a_layout->rows : a_layout->columns, d_layout->attributes[5],
                          alpha, matrix(a, trans_a, a_layout), matrix(b, trans_b, b_layout), beta,
                          matrix(d, 0, d_layout));
  return kSuccess;
}

int cublasCreate_v2(Descriptor** handle) { return Create(handle); }
DESTROYS(cublasDestroy_v2)
int cublasSetStream_v2() { return kSuccess; }
int cublasSetWorkspace_v2() { return kSuccess; }
int cublasSetPointerMode_v2() { return kSuccess; }
int cublasSetMathMode(void*, int mode) { return mock_math_mode = mode, kSuccess; }

int cublasGemmStridedBatchedEx_64(void*, int trans_a, int trans_b, int64_t m, int64_t n, int64_t k,
                                  const void* alpha, const void* a, int type, int64_t lda,
                                  int64_t stride_a, const void* b, int, int64_t ldb,
                                  int64_t stride_b, const void* beta, void* c, int c_type,
                                  int64_t ldc, int64_t stride_c, int64_t batches, int, int) {
  ++mock_classic_calls;
  MultiplyFor(type)(m, n, k, batches, alpha, {a, trans_a, lda, stride_a, type},
                    {b, trans_b, ldb, stride_b, type}, beta, {c, 0, ldc, stride_c, c_type});
  return kSuccess;
}

}  // extern "C"
