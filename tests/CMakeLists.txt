find_package(GTest REQUIRED CONFIG)
include(GoogleTest)

add_library(stepkeep_test_support INTERFACE)
target_include_directories(stepkeep_test_support INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(stepkeep_test_support INTERFACE stepkeep::core GTest::gmock GTest::gtest_main)

# A GoogleTest program. Test code is not optimised, which more than halves its build time.
function(stepkeep_tests name)
  stepkeep_program(${name} ${ARGN})
  target_compile_options(${name} PRIVATE -O0)
  target_link_libraries(${name} PRIVATE stepkeep_test_support)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 PROPERTIES TIMEOUT 600)
endfunction()

file(GLOB core_tests CONFIGURE_DEPENDS format/*.cpp policy/*.cpp run/*.cpp settings/*.cpp
  store/*.cpp transfer/*.cpp)
stepkeep_tests(core_tests ${core_tests})
target_include_directories(core_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(core_tests PRIVATE STEPKEEP_TESTS_DIR="${CMAKE_CURRENT_SOURCE_DIR}")
target_precompile_headers(core_tests PRIVATE support/core_test.hpp)

if(TARGET stepkeep::libtorch)
  add_subdirectory(adapters/libtorch)
endif()
add_subdirectory(routines)
if(TARGET stepkeep_cli)
  add_subdirectory(cli)
endif()
