# A cargo that is too old, or that rustup has no toolchain for, counts as absent.
find_program(CARGO cargo)
if(CARGO)
  execute_process(COMMAND ${CARGO} --version OUTPUT_VARIABLE cargo_version ERROR_QUIET)
  string(REGEX MATCH "[0-9]+\\.[0-9]+" cargo_version "${cargo_version}")
endif()
if(NOT cargo_version VERSION_GREATER_EQUAL 1.82)
  message(STATUS "No cargo 1.82 or later: leaving out the Rust sample")
  return()
endif()

add_custom_target(train_rust ALL
  COMMAND ${CMAKE_COMMAND} -E env STEPKEEP_LIB_DIR=$<TARGET_FILE_DIR:stepkeep_c>
    ${CARGO} build --quiet --release --offline --target-dir ${PROJECT_BINARY_DIR}/cargo
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR} VERBATIM)
add_dependencies(train_rust stepkeep_c)
