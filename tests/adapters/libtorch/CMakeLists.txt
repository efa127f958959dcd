stepkeep_tests(libtorch_tests
  generators_test.cpp
  module_test.cpp
  optimizer_test.cpp
  sampler_test.cpp
  scheduler_test.cpp
  tensor_test.cpp)
target_link_libraries(libtorch_tests PRIVATE stepkeep::libtorch)
target_precompile_headers(libtorch_tests PRIVATE torch_headers.hpp)

# The tests that Python drives.

find_package(Python3 COMPONENTS Interpreter)
set(python_status "no interpreter")
if(Python3_FOUND)
  execute_process(COMMAND ${Python3_EXECUTABLE} -c
    "from importlib.util import find_spec; assert all(map(find_spec, ['pytest', 'safetensors', 'torch']))"
    RESULT_VARIABLE python_status ERROR_QUIET)
endif()
if(NOT python_status EQUAL 0)
  message(STATUS "No Python with pytest, safetensors and torch: leaving out the tests that need it")
  return()
endif()

# Runs the pytest file `file`, which finds `program` in the environment variable PROGRAM.
function(python_test name file program)
  add_test(NAME ${name} COMMAND ${Python3_EXECUTABLE} -B -m pytest --quiet -p no:cacheprovider
    ${CMAKE_CURRENT_SOURCE_DIR}/${file})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT PROGRAM=$<TARGET_FILE:${program}> TIMEOUT 600)
endfunction()

stepkeep_program(write_examples write_examples.cpp)
target_compile_options(write_examples PRIVATE -O0)
target_link_libraries(write_examples PRIVATE stepkeep::libtorch stepkeep_test_support)
target_precompile_headers(write_examples REUSE_FROM libtorch_tests)
python_test(StockToolsReadTheFiles test_stock_tools.py write_examples)

if(TARGET train_lm)
  python_test(TrainLmSurvivesInterruptions test_train_lm.py train_lm)
endif()
