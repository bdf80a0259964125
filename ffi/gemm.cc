// tenferro_gemm: C = alpha op(A) op(B) + beta C by cuBLAS, column-major and strided-batched.
// Operands: A, B and, if the call is `scaled`, alpha and beta. Results: C, workspace.
#include <complex>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <utility>

#include "cublas_lt.h"
#include "targets.h"

namespace tenferro {
namespace {

class LtHandle {
 public:
  static constexpr CacheLimits kCache{"cuBLASLt handle", 1, 0};

  LtHandle() { Check(Cublas::Get().create_handle(&handle_), "create a cuBLAS handle"); }
  ~LtHandle() { Cublas::Get().destroy_handle(handle_); }

  size_t bytes() const { return 0; }
  Cublas::Handle* get() const { return handle_; }

 private:
  Cublas::Handle* handle_ = nullptr;
};

// Descriptors live on the host, so making one is safe during a graph capture.
template <class T, class Field>
class Descriptor {
 public:
  template <class Create, class... Arguments>
  Descriptor(Create create, Cublas::Set<T, Field>* set, Cublas::Destroy<T>* destroy,
             Arguments... arguments)
      : owned_(nullptr, destroy), set_(set) {
    T* created = nullptr;
    Check(create(&created, arguments...), "describe the product to cuBLAS");
    owned_.reset(created);
  }

  template <class Value>
  void Set(Field field, Value value) {
    Check(set_(get(), field, &value, sizeof value), "describe the product to cuBLAS");
  }

  T* get() const { return owned_.get(); }

 private:
  std::unique_ptr<T, Cublas::Destroy<T>*> owned_;
  Cublas::Set<T, Field>* set_;
};

struct Arithmetic {
  Cublas::DataType data;
  Cublas::ComputeType compute;
  const void* one;
  const void* zero;
};

Arithmetic ArithmeticFor(ffi::DataType dtype, bool allow_tf32) {
  // A complex number starts with its real part, so these serve the real types too.
  static constexpr std::complex<float> kOne32 = 1, kZero32 = 0;
  static constexpr std::complex<double> kOne64 = 1, kZero64 = 0;
  const auto single = allow_tf32 ? Cublas::ComputeType::kTf32 : Cublas::ComputeType::kF32;
  switch (dtype) {
    case ffi::F32:
      return {Cublas::DataType::kF32, single, &kOne32, &kZero32};
    case ffi::C64:
      return {Cublas::DataType::kC64, single, &kOne32, &kZero32};
    case ffi::F64:
      return {Cublas::DataType::kF64, Cublas::ComputeType::kF64, &kOne64, &kZero64};
    case ffi::C128:
      return {Cublas::DataType::kC128, Cublas::ComputeType::kF64, &kOne64, &kZero64};
    default:
      throw std::invalid_argument("cuBLAS takes float32, float64, complex64 and complex128 only");
  }
}

// XLA aligns a slice to its element only, and cuBLAS assumes 256 bytes unless it is told.
uint32_t Alignment(const void* data) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(data) | 256;
  return static_cast<uint32_t>(address & -address);
}

class Gemm : public Handler {
 public:
  static constexpr bool kUsesWorkspace = true;

  Gemm(Session& session, const Call& call) {
    PayloadVersion(call, 1);
    handle_ = session.Cached<LtHandle>("").get();
  }

  void Execute(Session& session, const Call& call) const;

 private:
  Cublas::Handle* handle_;
};

void Gemm::Execute(Session& session, const Call& call) const {
  using MatrixField = Cublas::MatrixField;
  using PreferenceField = Cublas::PreferenceField;
  using ProductField = Cublas::ProductField;
  const Cublas& cublas = Cublas::Get();

  const auto sizes = call.FixedIntegers("sizes", 4);
  const int64_t m = sizes[0], n = sizes[1], k = sizes[2], batch = sizes[3];
  const auto operations = call.FixedIntegers("operations", 2);
  const auto leading = call.FixedIntegers("leading", 3);
  const auto strides = call.FixedIntegers("batch_strides", 3);
  const bool scaled = call.Attribute<bool>("scaled");
  const Arithmetic types =
      ArithmeticFor(call.Result(0).element_type(), call.Attribute<bool>("allow_tf32"));
  const void* a = call.Operand(0).untyped_data();
  const void* b = call.Operand(1).untyped_data();
  const void* alpha = scaled ? call.Operand(2).untyped_data() : types.one;
  const void* beta = scaled ? call.Operand(3).untyped_data() : types.zero;
  void* c = call.Result(0).untyped_data();
  const Bytes workspace = session.RemainingWorkspace();

  Descriptor product(cublas.create_product, cublas.set_product, cublas.destroy_product,
                     types.compute, types.data);
  product.Set<int32_t>(ProductField::kScalarsOnDevice, scaled);
  product.Set<int32_t>(ProductField::kOperationA, operations[0]);
  product.Set<int32_t>(ProductField::kOperationB, operations[1]);

  const auto describe = [&](size_t index, uint64_t rows, uint64_t columns) {
    if (index < operations.size() && operations[index] != 0) std::swap(rows, columns);
    Descriptor matrix(cublas.create_matrix, cublas.set_matrix, cublas.destroy_matrix, types.data,
                      rows, columns, leading[index]);
    matrix.Set<int32_t>(MatrixField::kBatch, batch);
    matrix.Set<int64_t>(MatrixField::kBatchStride, strides[index]);
    return matrix;
  };
  const auto a_matrix = describe(0, m, k), b_matrix = describe(1, k, n),
             c_matrix = describe(2, m, n);

  Descriptor preference(cublas.create_preference, cublas.set_preference, cublas.destroy_preference);
  preference.Set<uint64_t>(PreferenceField::kWorkspaceBytes, workspace.size);
  preference.Set(PreferenceField::kAlignmentA, Alignment(a));
  preference.Set(PreferenceField::kAlignmentB, Alignment(b));
  preference.Set(PreferenceField::kAlignmentC, Alignment(c));
  preference.Set(PreferenceField::kAlignmentD, Alignment(c));

  Cublas::Choice choice;
  int found = 0;
  Check(cublas.choose(handle_, product.get(), a_matrix.get(), b_matrix.get(), c_matrix.get(),
                      c_matrix.get(), preference.get(), 1, &choice, &found),
        "find a cuBLAS kernel for the product");
  if (found == 0) throw std::runtime_error("cuBLAS has no kernel for the product");
  Check(cublas.multiply(handle_, product.get(), alpha, a, a_matrix.get(), b, b_matrix.get(), beta,
                        c, c_matrix.get(), c, c_matrix.get(), choice.algorithm, workspace.data,
                        workspace.size, session.stream()),
        "run cuBLAS's GEMM");
}

}  // namespace

Target GemmTarget() { return MakeTarget<Gemm>(); }

}  // namespace tenferro
