cmake_minimum_required(VERSION 3.19...4.1)
project(covariance LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

# Sets `variable` to what a line of Python prints.
function(ask_python variable program)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "${program}"
    OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${answer}" PARENT_SCOPE)
endfunction()

ask_python(nanobind_ROOT "import nanobind; print(nanobind.cmake_dir())")
ask_python(tenferro_headers "import tenferro_jax as tj; print(tj.cuda.include_dir())")
ask_python(xla_headers "import jax; print(jax.ffi.include_dir())")
ask_python(cuda_headers
  "from cuda.pathfinder import find_nvidia_header_directory as find; print(find('cudart'))")

find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_native covariance.cc)
target_compile_features(_native PRIVATE cxx_std_17)
target_include_directories(_native SYSTEM PRIVATE
  "${tenferro_headers}" "${xla_headers}" "${cuda_headers}")
target_link_libraries(_native PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS _native LIBRARY DESTINATION covariance)
