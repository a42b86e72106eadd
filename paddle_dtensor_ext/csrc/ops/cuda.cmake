# Adds the CUDA kernels if a toolkit fits Paddle's. Without one, GPUs are filled from the host.
#
# A driver that runs Paddle runs any toolkit of the same major version, and perhaps no other.
# No file sees both Paddle's headers and the toolkit's, so their versions need not fit each other.
# CUDACXX names a compiler to take regardless; CUDAARCHS names the architectures.
if("$ENV{CUDACXX}" STREQUAL "")
  string(REGEX MATCH "^[0-9]+" major "${DTX_CUDA_VERSION}")
  find_program(nvcc_on_path nvcc)
  file(GLOB installed /usr/local/cuda-${major}*/bin/nvcc)
  foreach(nvcc $ENV{CUDA_HOME}/bin/nvcc ${nvcc_on_path} /usr/local/cuda/bin/nvcc ${installed})
    execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE banner ERROR_QUIET)
    if(banner MATCHES "release ${major}\\.")
      set(ENV{CUDACXX} ${nvcc})
      break()
    endif()
  endforeach()
endif()

if(NOT "$ENV{CUDACXX}" STREQUAL "")
  # This also turns down a toolkit that rejects the host's compiler.
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(NOT CMAKE_CUDA_COMPILER)
  message(STATUS "No working nvcc for CUDA ${DTX_CUDA_VERSION}: building without the CUDA kernels")
  return()
endif()

enable_language(CUDA)
add_library(dtx_cuda STATIC ${kernels}/cuda_fill.cu)
set_target_properties(dtx_cuda PROPERTIES CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden
                                          POSITION_INDEPENDENT_CODE ON)
target_compile_options(dtx_cuda PRIVATE --fmad=false -Xcompiler=-ffp-contract=off)
if("$ENV{CUDAARCHS}" STREQUAL "" AND CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 11.5)
  # The module may be built on a machine without a GPU, and shared by machines with different ones.
  set_target_properties(dtx_cuda PROPERTIES CUDA_ARCHITECTURES OFF)
  target_compile_options(dtx_cuda PRIVATE -arch=all-major --threads=0 -Wno-deprecated-gpu-targets)
endif()

target_compile_definitions(dtx_native PRIVATE DTX_CUDA_KERNELS)
target_link_libraries(dtx_native PRIVATE dtx_cuda)
# The CUDA runtime is linked in statically, and must not mix with the one that Paddle brings.
target_link_options(dtx_native PRIVATE LINKER:--exclude-libs,ALL)
