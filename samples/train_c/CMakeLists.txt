stepkeep_program(train_c train.c)
set_target_properties(train_c PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_link_libraries(train_c PRIVATE stepkeep::c m)
