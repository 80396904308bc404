# One binding for each torch minor. They link neither Python nor torch's CUDA libraries, so any build of
# torch is enough to make them, and a C++ program can load them.
file(GLOB_RECURSE binding_sources CONFIGURE_DEPENDS csrc/binding/*.cpp)

foreach(torch_dir IN LISTS QUANTOPS_TORCH_DIRS)
  file(STRINGS ${torch_dir}/version.py version_line REGEX "^__version__")
  if(NOT version_line MATCHES "([0-9]+)\\.([0-9]+)")
    message(FATAL_ERROR "quantops: found no torch version in ${torch_dir}/version.py")
  endif()
  set(binding quantops_torch${CMAKE_MATCH_1}_${CMAKE_MATCH_2})
  message(STATUS "quantops: ${binding} against ${torch_dir}")

  add_library(${binding} SHARED ${binding_sources})
  target_include_directories(${binding} SYSTEM PRIVATE ${torch_dir}/include ${torch_dir}/include/torch/csrc/api/include)
  target_compile_options(${binding} PRIVATE -ffile-prefix-map=${torch_dir}=torch)
  # g++ 12 raises this one falsely inside c10::SmallVector.
  target_compile_options(${binding} PRIVATE -Wno-maybe-uninitialized)
  # One translation unit, because nearly all the time goes into torch's headers.
  set_target_properties(${binding} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_link_libraries(${binding} PRIVATE quantops_kernels ${torch_dir}/lib/libc10.so ${torch_dir}/lib/libtorch_cpu.so)
  target_link_options(${binding} PRIVATE LINKER:--no-undefined)
  set_target_properties(${binding} PROPERTIES INSTALL_RPATH "$ORIGIN")
  install(TARGETS ${binding} LIBRARY DESTINATION quantops/lib)
endforeach()
