# Puts the compiled parts into the Python wheel. The libraries and the command share the package's
# folder, where both the library and the command look for the S3 part.

# Installs `target` at `path` in the package, without the builder's search paths unless KEEP_RPATH
# follows.
function(stepkeep_install_in_wheel target path)
  set(file ${SKBUILD_PLATLIB_DIR}/stepkeep/${path})
  cmake_path(GET file PARENT_PATH folder)
  cmake_path(GET file FILENAME name)
  # A wheel holds no links, so the file itself gets the name.
  install(PROGRAMS $<TARGET_FILE:${target}> DESTINATION ${folder} RENAME ${name} COMPONENT wheel)
  if(NOT KEEP_RPATH IN_LIST ARGN)
    install(CODE "file(RPATH_REMOVE FILE [[${file}]])" COMPONENT wheel)
  endif()
endfunction()

install(FILES ${CMAKE_CURRENT_LIST_DIR}/../adapters/python/_stepkeep_command.py
  DESTINATION ${SKBUILD_PLATLIB_DIR} COMPONENT wheel)
stepkeep_install_in_wheel(stepkeep_c libstepkeep.so)
stepkeep_install_in_wheel(stepkeep_python _binding/$<TARGET_FILE_NAME:stepkeep_python>)
if(TARGET stepkeep_s3)
  # Until tools/repair_wheel.py bundles the AWS SDK, these need the way to it and to its OpenSSL.
  stepkeep_install_in_wheel(stepkeep_cli stepkeep KEEP_RPATH)
  stepkeep_install_in_wheel(stepkeep_s3 $<TARGET_FILE_NAME:stepkeep_s3> KEEP_RPATH)
else()
  stepkeep_install_in_wheel(stepkeep_cli stepkeep)
endif()
