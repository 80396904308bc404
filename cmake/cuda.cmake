# The objects `quantops_cuda`: the CUDA kernels, or without nvcc, stand-ins that say why there are none.
if(QUANTOPS_CUDA)
  find_program(nvcc NAMES $ENV{CUDACXX} nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin NO_CACHE)
  if(NOT nvcc AND NOT QUANTOPS_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "quantops: QUANTOPS_CUDA is ${QUANTOPS_CUDA}, but nvcc was not found. Put it on PATH or set CUDA_HOME.")
  endif()
endif()
if(NOT nvcc)
  message(NOTICE "quantops: this build is CPU-only, because nvcc was not found or QUANTOPS_CUDA is OFF")
  add_library(quantops_cuda OBJECT csrc/cuda/runtime/absent.cpp csrc/info/no_gpus.cpp)
  return()
endif()

set(CMAKE_CUDA_COMPILER ${nvcc} CACHE FILEPATH "nvcc")
set(CMAKE_CUDA_ARCHITECTURES OFF)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.8)
  message(FATAL_ERROR "quantops: expected nvcc 12.8 or newer, got ${CMAKE_CUDA_COMPILER_VERSION}. "
                      "Point CUDA_HOME at a newer toolkit, or set QUANTOPS_CUDA=OFF for a CPU-only build.")
endif()

include(cmake/architectures.cmake)
if(NOT TORCH_CUDA_ARCH_LIST)
  set(TORCH_CUDA_ARCH_LIST "$ENV{TORCH_CUDA_ARCH_LIST}")
endif()
if(NOT TORCH_CUDA_ARCH_LIST)
  quantops_default_architectures(TORCH_CUDA_ARCH_LIST)
endif()
quantops_parse_architectures("${TORCH_CUDA_ARCH_LIST}" gencode_flags architectures)
list(JOIN architectures " " architectures)
message(STATUS "quantops: CUDA ${CMAKE_CUDA_COMPILER_VERSION} kernels for ${architectures}")

add_library(quantops_cuda OBJECT csrc/cuda/runtime/stream.cu csrc/info/gpus.cu)
set_source_files_properties(csrc/info/gpus.cu PROPERTIES COMPILE_DEFINITIONS "QUANTOPS_ARCHITECTURES=\"${architectures}\"")
set(cuda_flags ${gencode_flags} -fmad=false --expt-relaxed-constexpr --compress-mode=size)
target_compile_options(quantops_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>")

# No family includes another's headers, so an edit to one recompiles none of the others' kernels.

# The row-wise family. Its catalog is compiled in parts, so that every core has work.
set(catalog_parts 16)
math(EXPR last_part "${catalog_parts} - 1")
foreach(part RANGE ${last_part})
  file(CONFIGURE OUTPUT rowwise/part_${part}.cu CONTENT
       "#include \"cuda/rowwise/launch/launchers.cuh\"\ntemplate void quantops::cuda::add_launchers<${part}>(Launcher*);\n")
  target_sources(quantops_cuda PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/rowwise/part_${part}.cu)
endforeach()
target_sources(quantops_cuda PRIVATE csrc/cuda/rowwise/launch/run.cpp)
target_compile_definitions(quantops_cuda PRIVATE QUANTOPS_CATALOG_PARTS=${catalog_parts})

# The GEMM family.
target_sources(quantops_cuda PRIVATE csrc/cuda/gemm/run.cpp csrc/cuda/gemm/sm80/launch.cu)
