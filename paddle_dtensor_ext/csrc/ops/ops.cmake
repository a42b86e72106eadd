# Adds the fill kernels and their custom ops to dtx_native.
set(ops ${CMAKE_CURRENT_LIST_DIR})
include(${ops}/../kernels/kernels.cmake)
target_link_libraries(dtx_native PRIVATE dtx_kernels)
target_sources(dtx_native PRIVATE ${ops}/fill_ops.cc)
# In the bindings' group, the ops cost no second pass over Paddle's headers.
set_source_files_properties(${ops}/fill_ops.cc PROPERTIES UNITY_GROUP bindings)

if(DTX_CUDA_VERSION)
  include(${ops}/cuda.cmake)
endif()
