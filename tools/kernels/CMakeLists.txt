# The CPU's check program, built with the flags that the native module gives the kernels.
cmake_minimum_required(VERSION 3.18)
project(check_kernels LANGUAGES CXX)
include(../../paddle_dtensor_ext/csrc/kernels/kernels.cmake)

if(EMULATE_AVX512)
  # SIMDe stands in for the intrinsics; the rest of the file is compiled for AVX2.
  target_compile_definitions(dtx_kernels PRIVATE DTX_EMULATE_AVX512)
  set_source_files_properties(${kernels}/batch_avx512.cc PROPERTIES COMPILE_OPTIONS
                                                                    "-mavx2;-mfma;-Wno-psabi")
endif()

add_executable(check_cpu check_cpu.cc)
set_target_properties(check_cpu PROPERTIES CXX_STANDARD 17)
target_compile_options(check_cpu PRIVATE -O1 -ffp-contract=off -Wall -Wextra)
target_include_directories(check_cpu PRIVATE ${kernels})
target_link_libraries(check_cpu PRIVATE dtx_kernels)
