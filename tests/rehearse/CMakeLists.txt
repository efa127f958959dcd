stepkeep_program(faulty_c faulty.c)
target_link_libraries(faulty_c PRIVATE stepkeep::c)
stepkeep_program(faulty_cpp faulty.cpp)
target_link_libraries(faulty_cpp PRIVATE stepkeep::core)

set(programs ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
stepkeep_python_test(Rehearse.test_command test_command.py ${programs} numpy)
stepkeep_python_test(Rehearse.test_faults test_faults.py ${programs} numpy torch)
stepkeep_python_test(Rehearse.test_samples test_samples.py ${programs}
  numpy safetensors torch lightning transformers accelerate)
get_directory_property(tests TESTS)
set_property(TEST ${tests} APPEND PROPERTY ENVIRONMENT
  PYTHONPATH=${PROJECT_SOURCE_DIR}/adapters/python STEPKEEP_LIBRARY=$<TARGET_FILE:stepkeep_c>)
