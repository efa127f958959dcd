stepkeep_library(torchscript
  src/archive.cpp
  src/attribute_reader.cpp
  src/attribute_writer.cpp
  src/attributes.cpp
  src/graph.cpp
  src/module.cpp
  src/slots.cpp)
target_include_directories(stepkeep_torchscript
  PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  PRIVATE ../libtorch/src)
target_link_libraries(stepkeep_torchscript PUBLIC stepkeep::libtorch PRIVATE OpenSSL::Crypto)

# The adapter describes state and the core moves its bytes, so a higher level buys nothing.
target_compile_options(stepkeep_torchscript PRIVATE $<$<NOT:$<CONFIG:Debug>>:-O1>)
target_precompile_headers(stepkeep_torchscript PRIVATE <torch/csrc/jit/api/module.h>
  <boost/json/value_from.hpp> <boost/json/value_to.hpp>)
