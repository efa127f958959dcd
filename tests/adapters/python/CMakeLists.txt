# One test for each file. All need torch, and a file named after another module needs that too.
set(needs_of_test_lightning lightning)
set(needs_of_test_transformers transformers accelerate peft)

file(GLOB files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} test_*.py)
list(REMOVE_ITEM files test_across_languages.py)
foreach(file IN LISTS files)
  string(REGEX MATCH "^test_[a-z]+" subject ${file})
  cmake_path(GET file STEM name)
  stepkeep_python_test(Python.${name} ${file} ""
    numpy safetensors torch ${needs_of_${subject}})
endforeach()

# The package loads this build's library.
get_directory_property(tests TESTS)
if(tests)
  set_property(TEST ${tests} APPEND PROPERTY ENVIRONMENT STEPKEEP_LIBRARY=$<TARGET_FILE:stepkeep_c>)
endif()
