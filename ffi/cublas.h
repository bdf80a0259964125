// The part of cuBLAS that the GEMM handler uses. It is declared here because cuBLAS's headers
// come only with the library itself, a download of some 400 MB that a build should not need.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>

#include "shared_library.h"

namespace tenferro {

struct Cublas {
  using Handle = struct cublasContext*;
  enum class Status : int { kSuccess = 0 };
  enum class Operation : int { kNone = 0, kTranspose = 1, kAdjoint = 2 };
  enum class PointerMode : int { kHost = 0, kDevice = 1 };
  enum class DataType : int { kF32 = 0, kF64 = 1, kC64 = 4, kC128 = 5 };
  enum class ComputeType : int { kF32 = 68, kF64 = 70, kTf32 = 77 };
  enum class Algorithm : int { kDefault = -1 };

  using Create = Status(Handle*);
  using SetStream = Status(Handle, CUstream);
  using SetWorkspace = Status(Handle, void*, size_t);
  using SetPointerMode = Status(Handle, PointerMode);
  using StatusText = const char*(Status);
  using Gemm = Status(Handle, Operation, Operation, int64_t m, int64_t n, int64_t k,
                      const void* alpha, const void* a, DataType, int64_t lda, long long stride_a,
                      const void* b, DataType, int64_t ldb, long long stride_b, const void* beta,
                      void* c, DataType, int64_t ldc, long long stride_c, int64_t batch,
                      ComputeType, Algorithm);

  static const Cublas& Get();

  // The name resolves to the copy that cuda-pathfinder or JAX has loaded into the process.
  const SharedLibrary library{"libcublas.so.13", "Run: pip install 'tenferro-jax[cuda13]'"};
  Create* const create = library.Find<Create>("cublasCreate_v2");
  SetStream* const set_stream = library.Find<SetStream>("cublasSetStream_v2");
  SetWorkspace* const set_workspace = library.Find<SetWorkspace>("cublasSetWorkspace_v2");
  SetPointerMode* const set_pointer_mode = library.Find<SetPointerMode>("cublasSetPointerMode_v2");
  StatusText* const status_name = library.Find<StatusText>("cublasGetStatusName");
  StatusText* const status_meaning = library.Find<StatusText>("cublasGetStatusString");
  Gemm* const gemm = library.Find<Gemm>("cublasGemmStridedBatchedEx_64");
};

// Throws unless `status` is success. `action` completes the sentence "could not ...".
void Check(Cublas::Status status, const char* action);

}  // namespace tenferro
