stepkeep_program(finetune_script main.cpp)
target_link_libraries(finetune_script PRIVATE stepkeep::torchscript sample_common)
