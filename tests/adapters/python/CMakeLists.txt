# One test for each file. All need torch, and those of a trainer need its modules too. The larger
# subjects have a label of their own, beside "python".
set(needs_of_test_data accelerate datasets lightning pytorch_lightning torchdata transformers)
set(needs_of_test_engines accelerate deepspeed lightning peft transformers)
set(needs_of_test_switching ${needs_of_test_engines})
set(needs_of_test_exits accelerate lightning transformers)
set(needs_of_test_lightning jsonargparse lightning pytorch_lightning)
set(needs_of_test_transformers transformers accelerate optuna peft)

file(GLOB files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} test_*.py)
list(REMOVE_ITEM files test_across_languages.py test_migrate_to_cpp.py)
foreach(file IN LISTS files)
  string(REGEX MATCH "^test_[a-z]+" subject ${file})
  cmake_path(GET file STEM name)
  stepkeep_python_test(Python.${name} ${file} ""
    numpy safetensors torch ${needs_of_${subject}})
  if(subject MATCHES "^test_(data|engines|lightning|migrate|transformers)$")
    set_property(TEST Python.${name} APPEND PROPERTY LABELS ${CMAKE_MATCH_1})
  endif()
endforeach()

# A test whose other half is a C++ program on the given adapter.
function(python_test_with_program name program adapter)
  if(NOT TARGET ${adapter})
    return()
  endif()
  stepkeep_program(${program} ${program}.cpp)
  stepkeep_compile_as_test(${program})
  target_link_libraries(${program} PRIVATE ${adapter} stepkeep_test_support)
  target_precompile_headers(${program} REUSE_FROM libtorch_tests)
  stepkeep_python_test(Python.${name} ${name}.py $<TARGET_FILE:${program}> numpy safetensors torch)
endfunction()
python_test_with_program(test_across_languages continue_runs stepkeep::libtorch)
python_test_with_program(test_migrate_to_cpp continue_routine stepkeep::torchscript)

# The package loads this build's library.
get_directory_property(tests TESTS)
if(tests)
  set_property(TEST ${tests} APPEND PROPERTY ENVIRONMENT STEPKEEP_LIBRARY=$<TARGET_FILE:stepkeep_c>)
endif()
