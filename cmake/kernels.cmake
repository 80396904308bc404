# The kernel library: every CPU and CUDA kernel, with no dependence on torch or Python.
if(QUANTOPS_KERNEL_LIBRARY)
  message(STATUS "quantops: taking the kernels from ${QUANTOPS_KERNEL_LIBRARY}")
  add_library(quantops_kernels SHARED IMPORTED)
  set_target_properties(quantops_kernels PROPERTIES IMPORTED_LOCATION ${QUANTOPS_KERNEL_LIBRARY})
  install(PROGRAMS ${QUANTOPS_KERNEL_LIBRARY} DESTINATION quantops/lib RENAME libquantops_kernels.so)
  return()
endif()

# The CUDA planners are plain C++, so a build without nvcc can still show and test their plans.
file(GLOB host_sources CONFIGURE_DEPENDS csrc/cpu/*.cpp csrc/jobs/*.cpp csrc/cuda/rehearsal.cpp
     csrc/cuda/rowwise/plan/*.cpp csrc/cuda/*/plan.cpp csrc/cuda/gemm/*/plan.cpp csrc/cuda/gemm/describe.cpp
     csrc/cuda/gemm/grouped/rehearsal.cpp)
add_library(quantops_host OBJECT ${host_sources} csrc/info/info.cpp csrc/info/gpu_limits.cpp)

include(cmake/cuda.cmake)

add_library(quantops_kernels SHARED)
target_link_libraries(quantops_kernels PRIVATE quantops_host quantops_cuda)
# Hiding the static CUDA runtime keeps it apart from the one that torch loads.
target_link_options(quantops_kernels PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL)
install(TARGETS quantops_kernels LIBRARY DESTINATION quantops/lib)

# x86 compilers leave scheduling to the processor, whose window is too short to overlap two activations.
set_source_files_properties(csrc/cpu/loops/producers.cpp csrc/cpu/loops/activation_backward.cpp PROPERTIES COMPILE_OPTIONS
                            "$<$<CXX_COMPILER_ID:GNU>:-fschedule-insns;-fsched-pressure>")

# Compiles the CPU loops into the namespace `isa`, with the flags that follow.
function(quantops_add_loops isa)
  file(GLOB sources CONFIGURE_DEPENDS csrc/cpu/loops/*.cpp)
  add_library(quantops_${isa} OBJECT ${sources})
  target_compile_definitions(quantops_${isa} PRIVATE QUANTOPS_ISA=${isa})
  target_compile_options(quantops_${isa} PRIVATE ${ARGN})
  target_link_libraries(quantops_kernels PRIVATE quantops_${isa})
endfunction()

# The linker keeps the first copy of an inline function, so the copies that need more instructions go last.
quantops_add_loops(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  quantops_add_loops(avx2 -mavx2 -mfma -mf16c)
  quantops_add_loops(avx512 -mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
  target_compile_definitions(quantops_host PRIVATE QUANTOPS_WITH_AVX)
endif()
