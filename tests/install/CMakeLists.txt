stepkeep_python_test(WorksAsADependency test_install.py ${PROJECT_BINARY_DIR})
stepkeep_python_test(InstallsAsAWheel test_wheel.py ${PROJECT_BINARY_DIR} numpy pip scikit_build_core)

# The test builds these itself. Naming them here gives the linter their compile commands.
add_library(consumer_sources OBJECT EXCLUDE_FROM_ALL consumer/count.cpp consumer/list.c)
target_link_libraries(consumer_sources PRIVATE stepkeep::core stepkeep::c)
if(TARGET stepkeep::libtorch)
  target_sources(consumer_sources PRIVATE consumer/sample.cpp)
  target_link_libraries(consumer_sources PRIVATE stepkeep::libtorch)
endif()
if(TARGET stepkeep::torchscript)
  target_sources(consumer_sources PRIVATE consumer/script.cpp)
  target_link_libraries(consumer_sources PRIVATE stepkeep::torchscript)
endif()
