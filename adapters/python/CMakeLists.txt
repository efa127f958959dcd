# The package's compiled module. In a build tree, the package finds it in python/ beside the library.
add_library(stepkeep_python MODULE src/catcher.c src/scalars.c src/tensors.c)
stepkeep_warnings(stepkeep_python)
target_include_directories(stepkeep_python PRIVATE ../c/include)
target_link_libraries(stepkeep_python PRIVATE dlpack::dlpack Python3::Module Threads::Threads)

# Python 3.11's stable ABI serves every later Python, except a free-threaded one.
if(Python3_SOABI MATCHES "^cpython-[0-9]+t")
  set(abi ${Python3_SOABI})
else()
  set(abi abi3)
  target_compile_definitions(stepkeep_python PRIVATE Py_LIMITED_API=0x030B0000)
endif()
set_target_properties(stepkeep_python PROPERTIES PREFIX "" OUTPUT_NAME catcher SUFFIX .${abi}.so
  C_VISIBILITY_PRESET hidden LIBRARY_OUTPUT_DIRECTORY $<TARGET_FILE_DIR:stepkeep_c>/python)

# Building the library is then all that a checkout's package needs.
add_dependencies(stepkeep_c stepkeep_python)
