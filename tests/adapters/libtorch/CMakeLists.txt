stepkeep_tests(libtorch_tests
  cuda_test.cpp
  generators_test.cpp
  keep_live_test.cpp
  module_test.cpp
  optimizer_test.cpp
  overlap_test.cpp
  sampler_test.cpp
  scheduler_test.cpp
  take_over_test.cpp
  tensor_test.cpp
  weight_average_test.cpp
  world_test.cpp)
target_link_libraries(libtorch_tests PRIVATE stepkeep::libtorch)
target_precompile_headers(libtorch_tests PRIVATE torch_headers.hpp)

stepkeep_program(write_examples write_examples.cpp)
stepkeep_compile_as_test(write_examples)
target_link_libraries(write_examples PRIVATE stepkeep::libtorch stepkeep_test_support)
target_precompile_headers(write_examples REUSE_FROM libtorch_tests)
stepkeep_python_test(StockToolsReadTheFiles test_stock_tools.py $<TARGET_FILE:write_examples>
  safetensors torch)

if(TARGET train_lm)
  stepkeep_python_test(TrainLmSurvivesInterruptions test_train_lm.py $<TARGET_FILE:train_lm>)
endif()
if(TARGET train_ranks)
  stepkeep_python_test(TrainRanksSurvivesInterruptions test_train_ranks.py
    $<TARGET_FILE:train_ranks> torch)
endif()
if(TARGET predict_exported AND TARGET stepkeep::c)
  stepkeep_python_test(ExportedModuleResumesAndReachesCpp test_train_exported.py
    $<TARGET_FILE:predict_exported> torch)
endif()
