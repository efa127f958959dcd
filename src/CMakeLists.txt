file(GLOB sources CONFIGURE_DEPENDS *.cpp format/*.cpp policy/*.cpp run/*.cpp settings/*.cpp
  store/*.cpp transfer/*.cpp)
stepkeep_library(core ${sources})
target_include_directories(stepkeep_core
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/plugin>
  PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_features(stepkeep_core PUBLIC cxx_std_20)
# A consumer that has chosen no build type still gets fast saves.
target_compile_options(stepkeep_core PRIVATE $<$<CONFIG:>:-O3>)
target_link_libraries(stepkeep_core PUBLIC Boost::headers PRIVATE OpenSSL::Crypto Threads::Threads)
target_precompile_headers(stepkeep_core PRIVATE
  <algorithm> <boost/json/value.hpp> <filesystem> <functional> <map> <mutex> <set> <thread>)
if(LibTorch_OLD_ABI)
  target_compile_definitions(stepkeep_core PUBLIC _GLIBCXX_USE_CXX11_ABI=0)
endif()

if(STEPKEEP_CLI)
  add_subdirectory(cli)
endif()
