# One shared object with the bindings and the custom ops, tied to one exact Paddle build.
# runtime/build.py supplies DTX_PADDLE_DIR, DTX_PADDLE_VERSION, DTX_CUDA_VERSION and DTX_PYTHON_INCLUDE.
cmake_minimum_required(VERSION 3.18)
project(dtx_native LANGUAGES CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

file(GLOB binding_sources CONFIGURE_DEPENDS bindings/*.cc private_abi/*.cc)
add_library(dtx_native MODULE ${binding_sources})
# Most of the compile time goes into Paddle's headers, so the bindings share one pass over them.
# CMake leaves a file out of its group if it has COMPILE_OPTIONS of its own.
set_source_files_properties(${binding_sources} PROPERTIES UNITY_GROUP bindings)
set_target_properties(
  dtx_native
  PROPERTIES PREFIX ""
             CXX_STANDARD 17
             CXX_STANDARD_REQUIRED ON
             CXX_VISIBILITY_PRESET hidden
             UNITY_BUILD ON
             UNITY_BUILD_MODE GROUP
             LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}
             # Paddle is imported first, so its libraries are found by name wherever it is installed.
             SKIP_BUILD_RPATH ON)
target_include_directories(dtx_native PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_include_directories(dtx_native SYSTEM PRIVATE ${DTX_PADDLE_DIR}/include
                           ${DTX_PADDLE_DIR}/include/third_party ${DTX_PYTHON_INCLUDE})
target_compile_definitions(dtx_native PRIVATE _GLIBCXX_USE_CXX11_ABI=1
                           DTX_PADDLE_VERSION=${DTX_PADDLE_VERSION}
                           DTX_CUDA_BUILD=$<BOOL:${DTX_CUDA_VERSION}>)
target_compile_options(dtx_native PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O2 -Wall>)

if(DTX_PADDLE_VERSION LESS 30000)
  target_include_directories(dtx_native BEFORE PRIVATE private_abi/compat/2.6)
  file(GLOB onednn ${DTX_PADDLE_DIR}/libs/libdnnl.so*)
  if(onednn)
    target_compile_definitions(dtx_native PRIVATE PADDLE_WITH_DNNL)
  endif()
endif()

target_link_directories(dtx_native PRIVATE ${DTX_PADDLE_DIR}/base ${DTX_PADDLE_DIR}/libs)
foreach(library base/libpaddle.so libs/libphi_core.so libs/libphi.so libs/libcommon.so)
  if(EXISTS ${DTX_PADDLE_DIR}/${library})
    get_filename_component(name ${library} NAME)
    target_link_libraries(dtx_native PRIVATE -l:${name})
  endif()
endforeach()

include(ops/ops.cmake OPTIONAL)
