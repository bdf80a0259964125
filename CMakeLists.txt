cmake_minimum_required(VERSION 3.18...4.1)
project(tenferro_jax LANGUAGES CXX)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(STATUS "JAX has CUDA on Linux only: building without the FFI handlers")
  return()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})

# Sets `variable` to the folders of a Python package, without importing it.
function(find_python_package variable package)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
      "import importlib.util as u; print(*u.find_spec('${package}').submodule_search_locations, sep=';')"
    OUTPUT_VARIABLE folders OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(${variable} "${folders}" PARENT_SCOPE)
endfunction()

find_python_package(nanobind_folders nanobind)
find_python_package(jaxlib_folders jaxlib)
find_python_package(nvidia_folders nvidia)

find_package(nanobind CONFIG REQUIRED HINTS ${nanobind_folders} PATH_SUFFIXES cmake)

find_path(XLA_INCLUDE_DIR xla/ffi/api/ffi.h HINTS ${jaxlib_folders} PATH_SUFFIXES include)
if(NOT XLA_INCLUDE_DIR)
  message(FATAL_ERROR "XLA's FFI headers were not found. Run: pip install jaxlib")
endif()

find_path(CUDA_INCLUDE_DIR cuda.h
  HINTS ${nvidia_folders} ENV CUDA_HOME ENV CUDA_PATH
  PATHS /usr/local/cuda
  PATH_SUFFIXES cu13/include include)
if(NOT CUDA_INCLUDE_DIR)
  message(FATAL_ERROR "cuda.h was not found. Run: pip install nvidia-cuda-runtime, or set CUDA_HOME")
endif()

nanobind_add_module(_ffi STABLE_ABI NOMINSIZE NB_DOMAIN tenferro_jax
  ffi/cublas_lt.cc ffi/gemm.cc ffi/launch.cc ffi/loaded_kernel.cc ffi/matmul.cc ffi/module.cc
  ffi/queue.cc ffi/queue_bindings.cc ffi/stream.cc)
target_compile_features(_ffi PRIVATE cxx_std_17)
target_compile_options(_ffi PRIVATE -Wall -Wextra)
target_include_directories(_ffi PRIVATE ffi/include)
target_include_directories(_ffi SYSTEM PRIVATE "${XLA_INCLUDE_DIR}" "${CUDA_INCLUDE_DIR}")
target_link_libraries(_ffi PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS _ffi LIBRARY DESTINATION tenferro_jax/_runtime)
install(DIRECTORY ffi/include DESTINATION tenferro_jax)
