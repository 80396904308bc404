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
# Code for sm_90a runs on Hopper alone, so only the kernels that need it are built that way, beside the others.
if(sm_90 IN_LIST architectures AND NOT TORCH_CUDA_ARCH_LIST MATCHES "compute_[0-9]+:sm_90")
  list(FIND architectures sm_90 position)
  math(EXPR position "${position} + 1")
  list(INSERT architectures ${position} sm_90a)
  list(REMOVE_DUPLICATES architectures)
endif()
set(has_sm_90a OFF)
if(sm_90a IN_LIST architectures)
  set(has_sm_90a ON)
endif()
list(JOIN architectures " " architectures)
message(STATUS "quantops: CUDA ${CMAKE_CUDA_COMPILER_VERSION} kernels for ${architectures}")

add_library(quantops_cuda OBJECT csrc/cuda/runtime/stream.cu csrc/info/gpus.cu)
set_source_files_properties(csrc/info/gpus.cu PROPERTIES COMPILE_DEFINITIONS "QUANTOPS_ARCHITECTURES=\"${architectures}\"")
set(cuda_flags -fmad=false --expt-relaxed-constexpr --compress-mode=size)
target_compile_options(quantops_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${gencode_flags};${cuda_flags}>")

# Kernels are compiled in parts, so that every core has work. Each part instantiates `function` from `header`.
function(quantops_add_parts target folder count header function)
  math(EXPR last "${count} - 1")
  foreach(part RANGE ${last})
    file(CONFIGURE OUTPUT ${folder}/part_${part}.cu CONTENT "#include \"${header}\"\ntemplate void quantops::cuda::${function};\n")
    target_sources(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${folder}/part_${part}.cu)
  endforeach()
endfunction()

# No family includes another's headers, so an edit to one recompiles none of the others' kernels.

# The row-wise family.
set(catalog_parts 16)
quantops_add_parts(quantops_cuda rowwise ${catalog_parts} cuda/rowwise/launch/launchers.cuh "add_launchers<@part@>(Launcher*)")
target_sources(quantops_cuda PRIVATE csrc/cuda/rowwise/launch/run.cpp)
target_compile_definitions(quantops_cuda PRIVATE QUANTOPS_CATALOG_PARTS=${catalog_parts})

# The GEMM family.
target_sources(quantops_cuda PRIVATE csrc/cuda/gemm/run.cpp csrc/cuda/gemm/sm80/launch.cu
               csrc/cuda/gemm/sm80/launch_grouped.cu csrc/cuda/gemm/grouped/launch.cu csrc/cuda/gemm/grouped/run.cpp)
if(has_sm_90a)
  add_library(quantops_sm_90a OBJECT csrc/cuda/gemm/sm90/launch.cu)
  set(wgmma_parts 4)
  quantops_add_parts(quantops_sm_90a wgmma ${wgmma_parts} cuda/gemm/sm90/launchers.cuh
                     "gemm::sm90::launch_if_in_part<@part@>(const Launch&)")
  target_compile_definitions(quantops_sm_90a PRIVATE QUANTOPS_WGMMA_PARTS=${wgmma_parts})
  target_compile_options(quantops_sm_90a PRIVATE -gencode=arch=compute_90a,code=sm_90a ${cuda_flags})
  target_link_libraries(quantops_cuda INTERFACE $<TARGET_OBJECTS:quantops_sm_90a>)
else()
  target_sources(quantops_cuda PRIVATE csrc/cuda/gemm/sm90/absent.cpp)
endif()

# The backward family.
target_sources(quantops_cuda PRIVATE csrc/cuda/backward/run.cpp csrc/cuda/backward/activations.cu csrc/cuda/backward/norms.cu)

# The routing family.
target_sources(quantops_cuda PRIVATE csrc/cuda/routing/run.cpp csrc/cuda/routing/top_k.cu csrc/cuda/routing/combination.cu)
