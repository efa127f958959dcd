find_package(GTest REQUIRED CONFIG)
include(GoogleTest)

add_library(stepkeep_test_support INTERFACE)
target_include_directories(stepkeep_test_support INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(stepkeep_test_support INTERFACE stepkeep::core GTest::gmock GTest::gtest_main)

# A test's ctest label is the name of its folder. The core's tests, which span several, have "core".
function(stepkeep_subject result)
  cmake_path(GET CMAKE_CURRENT_SOURCE_DIR FILENAME folder)
  string(REGEX REPLACE "^tests$" core folder ${folder})
  set(${result} ${folder} PARENT_SCOPE)
endfunction()

# Test code is not optimised, which more than halves its build time. UBSan's checks of each pointer
# would double that time again, so they are left to the product's code.
function(stepkeep_compile_as_test target)
  target_compile_options(${target} PRIVATE -O0)
  if(STEPKEEP_SANITIZE MATCHES undefined)
    target_compile_options(${target} PRIVATE
      -fno-sanitize=alignment,nonnull-attribute,null,object-size,pointer-overflow,vptr)
  endif()
endfunction()

# The linker keeps the first copy of an inline function or a template. This puts the libraries'
# copies, which are optimised and have every check, before those of the test code.
function(stepkeep_link_first target)
  foreach(library IN LISTS ARGN)
    target_link_options(${target} PRIVATE
      LINKER:--whole-archive,$<TARGET_FILE:${library}>,--no-whole-archive)
  endforeach()
endfunction()

# A GoogleTest program.
function(stepkeep_tests name)
  stepkeep_program(${name} ${ARGN})
  stepkeep_compile_as_test(${name})
  target_link_libraries(${name} PRIVATE stepkeep_test_support)
  stepkeep_subject(subject)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
    PROPERTIES TIMEOUT 600 LABELS ${subject})
endfunction()

# The Python modules that are importable, of those that tests use.
find_package(Python3 COMPONENTS Interpreter)
set(python_modules "")
if(Python3_FOUND)
  execute_process(OUTPUT_VARIABLE python_modules COMMAND ${Python3_EXECUTABLE} -c
    "import sys; from importlib.util import find_spec; print(*filter(find_spec, sys.argv[1:]), sep=';', end='')"
    accelerate datasets deepspeed jsonargparse lightning numpy optuna peft pip pytest pytorch_lightning safetensors
    scikit_build_core torch torchdata transformers)
endif()

# Runs a pytest file, which finds `program` in the environment variable PROGRAM.
# Further arguments are the Python modules that it needs. Without one of them, the test fails.
function(stepkeep_python_test name file program)
  foreach(module pytest ${ARGN})
    if(NOT module IN_LIST python_modules)
      add_test(NAME ${name} COMMAND sh -c "echo 'This needs Python with ${module}.'; exit 1")
      return()
    endif()
  endforeach()
  add_test(NAME ${name} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}/tests COMMAND ${Python3_EXECUTABLE} -B
    -m pytest --quiet -p no:cacheprovider ${CMAKE_CURRENT_SOURCE_DIR}/${file})
  stepkeep_subject(subject)
  # These are the long tests. Their cost starts them first, so that no core idles at the end.
  set_tests_properties(${name} PROPERTIES ENVIRONMENT PROGRAM=${program} TIMEOUT 1200 COST 1
    LABELS ${subject})
endfunction()

file(GLOB core_tests CONFIGURE_DEPENDS format/*.cpp mirror/*.cpp policy/*.cpp ranks/*.cpp run/*.cpp
  settings/*.cpp store/*.cpp tiers/*.cpp tensor/*.cpp)
stepkeep_tests(core_tests ${core_tests})
target_include_directories(core_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(core_tests PRIVATE STEPKEEP_TESTS_DIR="${CMAKE_CURRENT_SOURCE_DIR}")
target_precompile_headers(core_tests PRIVATE support/core_test.hpp)
stepkeep_link_first(core_tests stepkeep_core)

stepkeep_python_test(LayersPointOneWay tools/test_layers.py "")
stepkeep_python_test(PrivateNamesAreDeclared tools/test_private_names.py "")

if(STEPKEEP_CUDA AND CUDA_DRIVER_INCLUDE_DIR)
  add_subdirectory(cuda)
endif()
add_subdirectory(fuzz)
add_subdirectory(native)
add_subdirectory(reliability)

if(TARGET stepkeep::libtorch)
  add_subdirectory(adapters/libtorch)
  add_subdirectory(bench)
endif()
if(TARGET stepkeep::torchscript)
  add_subdirectory(adapters/torchscript)
endif()
if(TARGET stepkeep::c)
  add_subdirectory(adapters/c)
  add_subdirectory(adapters/python)
  if(STEPKEEP_INSTALL AND STEPKEEP_CLI AND PROJECT_IS_TOP_LEVEL)
    add_subdirectory(install)
    add_subdirectory(manual)
  endif()
endif()
if(TARGET stepkeep::s3 AND TARGET stepkeep::c AND TARGET stepkeep_cli)
  add_subdirectory(s3)
endif()
if(TARGET stepkeep::c AND TARGET stepkeep_cli)
  add_subdirectory(rehearse)
endif()
add_subdirectory(routines)
if(TARGET stepkeep_cli)
  add_subdirectory(cli)
endif()
