stepkeep_program(train_ranks main.cpp)
target_link_libraries(train_ranks PRIVATE stepkeep::libtorch sample_common)
