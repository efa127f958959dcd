file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/src/(cli|cli/rehearse|io/cuda|io/s3|io/s3/sdk)/[^/]*$")
if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(FILTER sources EXCLUDE REGEX "/xxh3/avx")
endif()
list(REMOVE_ITEM sources ${CMAKE_CURRENT_SOURCE_DIR}/io/folders.cpp)
stepkeep_library(core ${sources})
target_include_directories(stepkeep_core
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/plugin>
  PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_features(stepkeep_core PUBLIC cxx_std_20)
target_include_directories(stepkeep_core SYSTEM PRIVATE ${xxHash_INCLUDE_DIR})
# A consumer that has chosen no build type still gets fast saves.
target_compile_options(stepkeep_core PRIVATE $<$<CONFIG:>:-O3>)
# Fused multiply-adds, which compilers use on Arm, round differently.
target_compile_options(stepkeep_core PRIVATE -ffp-contract=off)
if(STEPKEEP_PRIVATE_BOOST)
  stepkeep_use_private_boost(stepkeep_core io/folders.cpp)
else()
  target_sources(stepkeep_core PRIVATE io/folders.cpp)
  target_link_libraries(stepkeep_core PUBLIC Boost::headers PRIVATE Boost::filesystem)
endif()
target_link_libraries(stepkeep_core PRIVATE OpenSSL::Crypto Threads::Threads)
target_precompile_headers(stepkeep_core PRIVATE
  <algorithm> <boost/json/value.hpp> <filesystem> <functional> <map> <mutex> <set> <thread>)
# The linker takes this one from the library only if a program brings no copy of its own.
set_source_files_properties(format/json/boost_json.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# This one keeps the ABI of Boost's compiled part, whatever the others have.
set_source_files_properties(io/folders.cpp PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON SKIP_PRECOMPILE_HEADERS ON)
# XXH3 is compiled for each instruction set, and picked at run time.
set_source_files_properties(format/xxh3/avx2.cpp format/xxh3/avx512.cpp PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON SKIP_PRECOMPILE_HEADERS ON)
set_source_files_properties(format/xxh3/avx2.cpp PROPERTIES COMPILE_OPTIONS -mavx2)
set_source_files_properties(format/xxh3/avx512.cpp PROPERTIES COMPILE_OPTIONS -mavx512f)
if(STEPKEEP_CUDA)
  find_path(CUDA_DRIVER_INCLUDE_DIR cuda.h HINTS ${CUDAToolkit_ROOT} ENV CUDA_PATH ENV CUDA_HOME
    PATHS /usr/local/cuda /opt/cuda
    PATH_SUFFIXES include targets/${CMAKE_SYSTEM_PROCESSOR}-linux/include targets/sbsa-linux/include)
endif()
# Only the header is needed: the driver itself is looked for at run time.
if(STEPKEEP_CUDA AND CUDA_DRIVER_INCLUDE_DIR)
  message(STATUS "Building the CUDA part with ${CUDA_DRIVER_INCLUDE_DIR}/cuda.h")
  target_sources(stepkeep_core PRIVATE io/cuda/driver.cpp)
  target_include_directories(stepkeep_core SYSTEM PRIVATE ${CUDA_DRIVER_INCLUDE_DIR})
else()
  target_sources(stepkeep_core PRIVATE io/cuda/absent.cpp)
endif()
# The S3 part is a library of its own, which this file looks for at run time.
target_sources(stepkeep_core PRIVATE io/s3/open_bucket.cpp)
set_source_files_properties(io/s3/open_bucket.cpp PROPERTIES
  COMPILE_DEFINITIONS STEPKEEP_S3_LIBRARY="libstepkeep_s3.so.${PROJECT_VERSION}")
target_link_libraries(stepkeep_core PRIVATE ${CMAKE_DL_LIBS})
if(STEPKEEP_S3)
  add_subdirectory(io/s3/sdk)
endif()
if(LibTorch_OLD_ABI)
  target_compile_definitions(stepkeep_core PUBLIC _GLIBCXX_USE_CXX11_ABI=0)
endif()

if(STEPKEEP_CLI)
  add_subdirectory(cli)
endif()
