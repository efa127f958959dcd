stepkeep_tests(torchscript_tests archive_test.cpp attributes_test.cpp graph_test.cpp module_test.cpp)
target_link_libraries(torchscript_tests PRIVATE stepkeep::torchscript)
target_precompile_headers(torchscript_tests PRIVATE torch_headers.hpp)

if(TARGET finetune_script)
  stepkeep_python_test(FinetuneScript test_finetune_script.py
    $<TARGET_FILE:finetune_script> safetensors torch)
endif()
