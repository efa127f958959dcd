file(GLOB sources CONFIGURE_DEPENDS *.cpp)
stepkeep_tests(routine_tests ${sources})
target_include_directories(routine_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(routine_tests PRIVATE
  STEPKEEP_ROUTINES_DIR="${PROJECT_SOURCE_DIR}/samples/routines")
target_precompile_headers(routine_tests PRIVATE routine.hpp)
