# cmake -S examples/cpp -B build/example -DTORCH_DIR=<the torch package's folder, or an unpacked libtorch>
cmake_minimum_required(VERSION 3.18)
project(run_model LANGUAGES CXX)

if(NOT EXISTS "${TORCH_DIR}/lib/libtorch.so")
  message(FATAL_ERROR "expected TORCH_DIR to be a folder with include/ and lib/libtorch.so, got '${TORCH_DIR}'")
endif()

# find_package(Torch) works too, but with a CUDA build of torch it insists on the CUDA toolkit.
add_executable(run_model run_model.cpp)
target_compile_features(run_model PRIVATE cxx_std_20)
target_include_directories(run_model SYSTEM PRIVATE ${TORCH_DIR}/include ${TORCH_DIR}/include/torch/csrc/api/include)
target_link_directories(run_model PRIVATE ${TORCH_DIR}/lib)
# No symbol of libtorch.so is used, but it is what brings in torch's CUDA support.
target_link_options(run_model PRIVATE LINKER:--no-as-needed LINKER:--allow-shlib-undefined)
target_link_libraries(run_model PRIVATE torch torch_cpu c10 ${CMAKE_DL_LIBS})
