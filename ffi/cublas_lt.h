// The part of cuBLASLt that the GEMM handler uses. It is declared here because the headers come
// only with the library itself, a download of some 400 MB that a build should not need.
//
// cuBLASLt rather than the classic interface: its handles hold no stream, so threads can share
// one, and its choice of kernel is about a tenth faster for complex128 on sm_90.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>

#include "tenferro/shared_library.h"

namespace tenferro {

struct Cublas {
  struct Handle;
  struct Product;
  struct Matrix;
  struct Preference;

  struct Choice {
    uint64_t algorithm[8];
    size_t workspace_bytes;
    int state;
    float waves;
    int reserved[4];
  };

  enum class Status : int { kSuccess = 0 };
  enum class DataType : int { kF32 = 0, kF64 = 1, kC64 = 4, kC128 = 5 };
  enum class ComputeType : int { kF32 = 68, kF64 = 70, kTf32 = 77 };
  enum class ProductField : int { kScalarsOnDevice = 2, kOperationA = 3, kOperationB = 4 };
  enum class MatrixField : int { kBatch = 5, kBatchStride = 6 };
  enum class PreferenceField : int {
    kWorkspaceBytes = 1,
    kAlignmentA = 5,
    kAlignmentB = 6,
    kAlignmentC = 7,
    kAlignmentD = 8,
  };

  template <class T, class... Arguments>
  using Create = Status(T**, Arguments...);
  template <class T, class Field>
  using Set = Status(T*, Field, const void* value, size_t bytes);
  template <class T>
  using Destroy = Status(T*);
  using Choose = Status(Handle*, Product*, Matrix* a, Matrix* b, Matrix* c, Matrix* d, Preference*,
                        int wanted, Choice*, int* found);
  using Multiply = Status(Handle*, Product*, const void* alpha, const void* a, Matrix*,
                          const void* b, Matrix*, const void* beta, const void* c, Matrix*, void* d,
                          Matrix*, const void* algorithm, void* workspace, size_t, CUstream);
  using StatusText = const char*(Status);

  static const Cublas& Get();

  // The name resolves to the copy that cuda-pathfinder or JAX has loaded into the process.
  const SharedLibrary library{"libcublasLt.so.13", "Run: pip install 'tenferro-jax[cuda13]'"};
  Create<Handle>* const create_handle = library["cublasLtCreate"];
  Destroy<Handle>* const destroy_handle = library["cublasLtDestroy"];
  Create<Product, ComputeType, DataType>* const create_product =
      library["cublasLtMatmulDescCreate"];
  Set<Product, ProductField>* const set_product = library["cublasLtMatmulDescSetAttribute"];
  Destroy<Product>* const destroy_product = library["cublasLtMatmulDescDestroy"];
  Create<Matrix, DataType, uint64_t, uint64_t, int64_t>* const create_matrix =
      library["cublasLtMatrixLayoutCreate"];
  Set<Matrix, MatrixField>* const set_matrix = library["cublasLtMatrixLayoutSetAttribute"];
  Destroy<Matrix>* const destroy_matrix = library["cublasLtMatrixLayoutDestroy"];
  Create<Preference>* const create_preference = library["cublasLtMatmulPreferenceCreate"];
  Set<Preference, PreferenceField>* const set_preference =
      library["cublasLtMatmulPreferenceSetAttribute"];
  Destroy<Preference>* const destroy_preference = library["cublasLtMatmulPreferenceDestroy"];
  Choose* const choose = library["cublasLtMatmulAlgoGetHeuristic"];
  Multiply* const multiply = library["cublasLtMatmul"];
  StatusText* const status_name = library["cublasLtGetStatusName"];
  StatusText* const status_meaning = library["cublasLtGetStatusString"];
};

// Throws unless `status` is success. `action` completes the sentence "could not ...".
void Check(Cublas::Status status, const char* action);

}  // namespace tenferro
