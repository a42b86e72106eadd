# The fill kernels, as the object library dtx_kernels. They need nothing of Paddle's.
set(kernels ${CMAKE_CURRENT_LIST_DIR})
find_package(Threads REQUIRED)

add_library(dtx_kernels OBJECT ${kernels}/cpu_fill.cc ${kernels}/batch_portable.cc)
set_target_properties(dtx_kernels PROPERTIES CXX_STANDARD 17 CXX_STANDARD_REQUIRED ON
                                             CXX_VISIBILITY_PRESET hidden POSITION_INDEPENDENT_CODE ON)
target_link_libraries(dtx_kernels PUBLIC Threads::Threads)
# The first two keep the bits the same everywhere, whatever CXXFLAGS say. The rest change no
# value, and let the loops vectorise.
target_compile_options(dtx_kernels PRIVATE -fno-fast-math -ffp-contract=off -fno-math-errno
                                           -fno-trapping-math -O3)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  target_sources(dtx_kernels PRIVATE ${kernels}/batch_avx2.cc ${kernels}/batch_avx512.cc)
  target_compile_definitions(dtx_kernels PRIVATE DTX_X86_PATHS)
  set_source_files_properties(${kernels}/batch_avx2.cc PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma")
  set_source_files_properties(
    ${kernels}/batch_avx512.cc
    PROPERTIES COMPILE_OPTIONS
               "-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl;-mfma;-mprefer-vector-width=512")
endif()
