# The native project lives inside the package, so that the wheel carries it.
# `python -m paddle_dtensor_ext build` runs it with the right settings; for an editor or a debug build:
#   cmake -B build -DPython_EXECUTABLE=.venv/bin/python && cmake --build build
cmake_minimum_required(VERSION 3.18)
project(paddle_dtensor_ext LANGUAGES CXX)

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "from paddle_dtensor_ext.runtime.build import cmake_settings as s; print(*s(), sep=';', end='')"
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
  OUTPUT_VARIABLE settings
  RESULT_VARIABLE failed)
if(failed)
  message(FATAL_ERROR "${Python_EXECUTABLE} cannot import Paddle. Set Python_EXECUTABLE to one that can.")
endif()
foreach(setting IN LISTS settings)
  string(REGEX MATCH "^-D([^=]+)=(.*)$" _ "${setting}")
  set(${CMAKE_MATCH_1} "${CMAKE_MATCH_2}")
endforeach()

add_subdirectory(paddle_dtensor_ext/csrc)
