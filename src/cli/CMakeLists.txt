find_package(CLI11 2.1 REQUIRED)

# The whole command as one function, `run_cli`, for programs that embed it.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/main\\.cpp$")
stepkeep_library(commands ${sources})
target_include_directories(stepkeep_commands PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/src>)
target_compile_definitions(stepkeep_commands PRIVATE STEPKEEP_VERSION="${PROJECT_VERSION}")
target_link_libraries(stepkeep_commands PRIVATE stepkeep::core CLI11::CLI11)
target_precompile_headers(stepkeep_commands PRIVATE
  <algorithm> <boost/json/value.hpp> <filesystem> <functional> <map> <mutex> <set>)

stepkeep_program(stepkeep_cli main.cpp)
set_target_properties(stepkeep_cli PROPERTIES OUTPUT_NAME stepkeep)
target_link_libraries(stepkeep_cli PRIVATE stepkeep::commands)
stepkeep_prefer_static_boost(stepkeep_cli)
