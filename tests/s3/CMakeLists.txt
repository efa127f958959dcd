find_program(SEAWEEDFS weed)
if(NOT SEAWEEDFS)
  message(STATUS "No SeaweedFS: leaving out the tests of the S3 part")
  return()
endif()

stepkeep_program(bucket_tests bucket_test.cpp)
stepkeep_compile_as_test(bucket_tests)
target_include_directories(bucket_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(bucket_tests PRIVATE stepkeep_test_support)

# One test for the whole folder, whose files share a server.
stepkeep_python_test(MirrorsToARealServer . ${CMAKE_RUNTIME_OUTPUT_DIRECTORY} numpy)
if(TEST MirrorsToARealServer)
  cmake_path(GET SEAWEEDFS PARENT_PATH server_folder)
  set_property(TEST MirrorsToARealServer APPEND PROPERTY ENVIRONMENT
    PYTHONPATH=${PROJECT_SOURCE_DIR}/adapters/python STEPKEEP_LIBRARY=$<TARGET_FILE:stepkeep_c>)
  set_property(TEST MirrorsToARealServer PROPERTY ENVIRONMENT_MODIFICATION
    PATH=path_list_prepend:${server_folder})
endif()
