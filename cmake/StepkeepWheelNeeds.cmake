# What pip's build must find. Its user sees no CMake options, so one line says what to install.

# Debian 12's default Boost is older than Boost.JSON.
cmake_host_system_information(RESULT release QUERY DISTRIB_VERSION_CODENAME)
set(boost libboost-filesystem-dev)
if(release STREQUAL "bookworm")
  set(boost libboost-filesystem1.81-dev)
endif()

# Notes a missing package under Debian's and conda-forge's names.
macro(stepkeep_need debian conda package)
  find_package(${package} ${ARGN} QUIET)
  if(NOT ${package}_FOUND)
    string(APPEND missing_debian " ${debian}")
    string(APPEND missing_conda " ${conda}")
  endif()
endmacro()

stepkeep_need(${boost} libboost-filesystem-devel Boost 1.81 CONFIG COMPONENTS filesystem)
stepkeep_need(libssl-dev openssl OpenSSL 3 COMPONENTS Crypto)
stepkeep_need(libdlpack-dev dlpack dlpack)
stepkeep_need(libcli11-dev cli11 CLI11 2.1)
stepkeep_need(libxxhash-dev xxhash xxHash)
# pip's backend names the headers' folder even if it lacks them, which FindPython3 fails on.
if(NOT EXISTS ${Python3_INCLUDE_DIR}/Python.h)
  unset(Python3_INCLUDE_DIR CACHE)
endif()
stepkeep_need(python3-dev python Python3 3.11 COMPONENTS Interpreter Development.Module)
if(missing_debian)
  # The leading space keeps CMake from wrapping the line.
  message(FATAL_ERROR " stepkeep needs more packages: run 'apt-get install${missing_debian}', "
    "or 'conda install -c conda-forge${missing_conda}'")
endif()

# Where the build requirement in pyproject.toml puts cuda.h.
foreach(prefix IN LISTS CMAKE_PREFIX_PATH)
  list(APPEND CMAKE_INCLUDE_PATH ${prefix}/nvidia/cuda_runtime/include)
endforeach()
