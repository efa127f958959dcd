stepkeep_program(train_lm arguments.cpp main.cpp)
target_link_libraries(train_lm PRIVATE stepkeep::libtorch CLI11::CLI11 OpenSSL::Crypto)
# The arithmetic happens inside LibTorch, so optimising this code would only slow the build.
target_compile_options(train_lm PRIVATE -O0)
