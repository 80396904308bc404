# The pybind11 module, quantops._info, for each interpreter. The first one must have pybind11 installed.
if(NOT QUANTOPS_PYTHONS)
  return()
endif()

function(quantops_ask_python python module expression result)
  execute_process(COMMAND ${python} -c "import ${module}; print(${module}.${expression})"
                  OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${result} ${answer} PARENT_SCOPE)
endfunction()

list(GET QUANTOPS_PYTHONS 0 first_python)
quantops_ask_python(${first_python} pybind11 "get_include()" pybind11_headers)

foreach(python IN LISTS QUANTOPS_PYTHONS)
  quantops_ask_python(${python} sysconfig "get_config_var('INCLUDEPY')" python_headers)
  quantops_ask_python(${python} sysconfig "get_config_var('SOABI')" abi)

  set(module quantops_info_${abi})
  add_library(${module} MODULE csrc/python/module.cpp)
  target_include_directories(${module} SYSTEM PRIVATE ${pybind11_headers} ${python_headers})
  target_compile_options(${module} PRIVATE -Os)
  target_link_libraries(${module} PRIVATE quantops_kernels)
  set_target_properties(${module} PROPERTIES PREFIX "" OUTPUT_NAME _info.${abi} INSTALL_RPATH "$ORIGIN/lib")
  install(TARGETS ${module} LIBRARY DESTINATION quantops)
endforeach()
