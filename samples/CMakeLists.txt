if(TARGET stepkeep::libtorch)
  find_package(CLI11 REQUIRED)
  add_subdirectory(train_lm)
endif()
