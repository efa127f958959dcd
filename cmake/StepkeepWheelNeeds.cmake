# What pip's build must find. Its user sees no CMake options, so one error names all that is missing.

find_package(Boost 1.81 QUIET CONFIG)
find_package(OpenSSL 3 QUIET COMPONENTS Crypto)
find_package(dlpack QUIET)
find_package(CLI11 2.1 QUIET)
find_package(xxHash QUIET)
set(missing "")
foreach(package Boost OpenSSL dlpack CLI11 xxHash)
  if(NOT ${package}_FOUND)
    list(APPEND missing ${package})
  endif()
endforeach()
if(missing)
  list(JOIN missing ", " missing)
  message(FATAL_ERROR "Not found: ${missing}. stepkeep's wheel needs the headers of Boost 1.81, "
    "OpenSSL 3, DLPack, CLI11 2.1 and xxHash 0.8, or later versions. Install them with one of these:\n"
    "  apt-get install libboost-dev libssl-dev libdlpack-dev libcli11-dev libxxhash-dev  # Debian 12: libboost1.81-dev\n"
    "  conda install -c conda-forge libboost-devel openssl dlpack cli11 xxhash\n"
    "or name their prefix in the environment variable CMAKE_PREFIX_PATH.")
endif()

# Where the build requirement in pyproject.toml puts cuda.h.
foreach(prefix IN LISTS CMAKE_PREFIX_PATH)
  list(APPEND CMAKE_INCLUDE_PATH ${prefix}/nvidia/cuda_runtime/include)
endforeach()
