file(GLOB sources CONFIGURE_DEPENDS *.cpp)
stepkeep_tests(cli_tests ${sources})
add_dependencies(cli_tests stepkeep_cli)
target_compile_definitions(cli_tests PRIVATE
  STEPKEEP_COMMAND="$<TARGET_FILE:stepkeep_cli>" STEPKEEP_VERSION="${PROJECT_VERSION}"
  STEPKEEP_TESTS_DIR="${PROJECT_SOURCE_DIR}/tests")
target_precompile_headers(cli_tests PRIVATE command.hpp)
