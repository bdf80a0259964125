// tenferro_gemm: C = alpha op(A) op(B) + beta C by cuBLAS, column-major and strided-batched.
// Operands: A, B and, if the call is `scaled`, alpha and beta. Results: C, workspace.
#include <complex>
#include <cstdint>
#include <mutex>
#include <stdexcept>

#include "call.h"
#include "cublas.h"
#include "session.h"

namespace tenferro {
namespace {

// A handle carries its stream, workspace and pointer mode, so one call at a time may use it.
class SharedHandle {
 public:
  template <class Use>
  void With(Use use) {
    const std::lock_guard lock(mutex_);
    if (handle_ == nullptr) {
      Cublas::Handle created = nullptr;
      Check(Cublas::Get().create(&created), "create a cuBLAS handle");
      handle_ = created;
    }
    use(handle_);
  }

 private:
  std::mutex mutex_;
  Cublas::Handle handle_ = nullptr;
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

void Initialize(const Session& session, const Call&) {
  session.PerContext<SharedHandle>().With([](Cublas::Handle) {});
}

void Execute(const Session& session, const Call& call) {
  const auto sizes = call.FixedIntegers("sizes", 4);  // m, n, k, batch
  const auto operations = call.FixedIntegers("operations", 2);
  const auto leading = call.FixedIntegers("leading", 3);
  const auto strides = call.FixedIntegers("batch_strides", 3);
  const bool scaled = call.Attribute<bool>("scaled");
  const ffi::AnyBuffer c = call.Result(0);
  const ffi::AnyBuffer workspace = call.Result(1);
  const Arithmetic types = ArithmeticFor(c.element_type(), call.Attribute<bool>("allow_tf32"));
  const void* a = call.Operand(0).untyped_data();
  const void* b = call.Operand(1).untyped_data();
  const void* alpha = scaled ? call.Operand(2).untyped_data() : types.one;
  const void* beta = scaled ? call.Operand(3).untyped_data() : types.zero;

  const Cublas& cublas = Cublas::Get();
  session.PerContext<SharedHandle>().With([&](Cublas::Handle handle) {
    // Setting the stream resets the workspace, so it comes first.
    Check(cublas.set_stream(handle, session.stream()), "give cuBLAS its stream");
    Check(cublas.set_workspace(handle, workspace.untyped_data(), workspace.size_bytes()),
          "give cuBLAS its workspace");
    Check(cublas.set_pointer_mode(
              handle, scaled ? Cublas::PointerMode::kDevice : Cublas::PointerMode::kHost),
          "tell cuBLAS where alpha and beta are");
    Check(cublas.gemm(handle, static_cast<Cublas::Operation>(operations[0]),
                      static_cast<Cublas::Operation>(operations[1]), sizes[0], sizes[1], sizes[2],
                      alpha, a, types.data, leading[0], strides[0], b, types.data, leading[1],
                      strides[1], beta, c.untyped_data(), types.data, leading[2], strides[2],
                      sizes[3], types.compute, Cublas::Algorithm::kDefault),
          "run cuBLAS's GEMM");
  });
}

}  // namespace

Target GemmTarget() { return MakeTarget<Initialize, Execute>(); }

}  // namespace tenferro
