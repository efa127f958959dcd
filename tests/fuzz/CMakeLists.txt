# Every build compiles the fuzzer's code, so that it cannot rot. Only STEPKEEP_FUZZ links it.
add_library(fuzz_targets OBJECT fuzzer.cpp parsers.cpp)
stepkeep_warnings(fuzz_targets)
target_include_directories(fuzz_targets PRIVATE .. ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(fuzz_targets PUBLIC stepkeep::core)

stepkeep_tests(parser_tests rejections_test.cpp)
target_link_libraries(parser_tests PRIVATE fuzz_targets)
target_compile_definitions(parser_tests PRIVATE STEPKEEP_TESTS_DIR="${PROJECT_SOURCE_DIR}/tests")

if(STEPKEEP_FUZZ)
  add_executable(fuzzer)
  target_link_libraries(fuzzer PRIVATE fuzz_targets)
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
endif()
