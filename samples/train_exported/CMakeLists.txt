stepkeep_program(predict_exported predict.cpp)
target_link_libraries(predict_exported PRIVATE stepkeep::libtorch)
# The arithmetic happens inside LibTorch, so optimising would only slow the build.
target_compile_options(predict_exported PRIVATE -O0)
