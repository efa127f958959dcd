# What the C++ samples share: their command line, and hashing.
find_package(CLI11 REQUIRED)
add_library(sample_common STATIC arguments.cpp)
stepkeep_warnings(sample_common)
target_include_directories(sample_common PUBLIC .)
target_link_libraries(sample_common PUBLIC stepkeep::core OpenSSL::Crypto PRIVATE CLI11::CLI11)
# The arithmetic happens inside LibTorch, so optimising a sample would only slow the build.
target_compile_options(sample_common PUBLIC -O0)
