stepkeep_program(train_lm main.cpp)
target_link_libraries(train_lm PRIVATE stepkeep::libtorch sample_common)
