# The simulated disk is optimised, unlike other test code, because the tests spend their time in it.
add_library(simulated_disk STATIC fingerprint.cpp simulated_disk.cpp)
stepkeep_warnings(simulated_disk)
target_include_directories(simulated_disk PUBLIC .. ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(simulated_disk PUBLIC stepkeep::core)

file(GLOB tests CONFIGURE_DEPENDS *_test.cpp)
stepkeep_tests(reliability_tests ${tests} audit.cpp crashes.cpp oracle.cpp scenarios.cpp world.cpp)
target_link_libraries(reliability_tests PRIVATE simulated_disk)
target_precompile_headers(reliability_tests PRIVATE ../support/core_test.hpp)
stepkeep_link_first(reliability_tests stepkeep_core simulated_disk)

stepkeep_program(trainer trainer.cpp)
target_include_directories(trainer PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(trainer PRIVATE stepkeep::core)
set_target_properties(trainer PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
add_dependencies(reliability_tests trainer)
set(trainer $<TARGET_FILE:trainer>)
if(CMAKE_CROSSCOMPILING_EMULATOR)
  # The kernel may not know how to start a program for another processor.
  list(JOIN CMAKE_CROSSCOMPILING_EMULATOR "' '" emulator)
  file(GENERATE OUTPUT emulated_trainer CONTENT "#!/bin/sh\nexec '${emulator}' '${trainer}' \"$@\"\n"
    FILE_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE)
  set(trainer ${CMAKE_CURRENT_BINARY_DIR}/emulated_trainer)
endif()
target_compile_definitions(reliability_tests PRIVATE STEPKEEP_TRAINER="${trainer}")
