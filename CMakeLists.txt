# Builds the three kinds of binary in the wheel. setup.py drives this file; it also works on its own.
cmake_minimum_required(VERSION 3.26)
project(quantops LANGUAGES CXX)

set(QUANTOPS_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO for whenever nvcc is found")
set(TORCH_CUDA_ARCH_LIST "" CACHE STRING "GPUs to build for; if empty, the environment variable, else the GPUs present")
set(QUANTOPS_TORCH_DIRS "" CACHE STRING "torch folders (with include/ and lib/), one for each binding to build")
set(QUANTOPS_PYTHONS "" CACHE STRING "Interpreters to build the pybind11 module for")
set(QUANTOPS_KERNEL_LIBRARY "" CACHE FILEPATH "A kernel library built from these sources, to use instead of compiling one")
option(QUANTOPS_WERROR "Treat warnings as errors" OFF)
option(QUANTOPS_SANITIZE "Instrument host code with ASan and UBSan" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

include(cmake/options.cmake)
include(cmake/kernels.cmake)
include(cmake/bindings.cmake)
include(cmake/python.cmake)
