# Compiler and linker settings that every target shares.
foreach(language CXX CUDA)
  set(CMAKE_${language}_STANDARD 20)
  set(CMAKE_${language}_STANDARD_REQUIRED ON)
  set(CMAKE_${language}_EXTENSIONS OFF)
  set(CMAKE_${language}_VISIBILITY_PRESET hidden)
endforeach()
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${QUANTOPS_WERROR})
# A change inside the kernel library does not relink the bindings, and no build path ends up in a binary.
set(CMAKE_LINK_DEPENDS_NO_SHARED ON)
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)

include_directories(include csrc)

# Contraction would change result bits. The other two flags change none, and let loops vectorise.
set(host_flags -ffp-contract=off -fno-math-errno -fno-trapping-math -Wall -Wextra -Wno-psabi
               -ffile-prefix-map=${PROJECT_SOURCE_DIR}/=)
list(JOIN host_flags "," host_flags_for_nvcc)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${host_flags}>"
                    "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=${host_flags_for_nvcc}>")

if(QUANTOPS_SANITIZE)
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${sanitizers};-O1;-g1;-fno-omit-frame-pointer>")
  add_link_options(${sanitizers})
endif()
