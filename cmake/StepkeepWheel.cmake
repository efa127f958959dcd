# Puts the compiled parts into the Python wheel. The libraries and the command share the package's
# folder, where both the library and the command look for the S3 part.

# Installs `target` at `path` in the package. It keeps the builder's search paths, until
# tools/repair_wheel.py bundles what it finds there.
function(stepkeep_install_in_wheel target path)
  set(file ${SKBUILD_PLATLIB_DIR}/stepkeep/${path})
  cmake_path(GET file PARENT_PATH folder)
  cmake_path(GET file FILENAME name)
  # A wheel holds no links, so the file itself gets the name.
  install(PROGRAMS $<TARGET_FILE:${target}> DESTINATION ${folder} RENAME ${name} COMPONENT wheel)
endfunction()

install(FILES ${CMAKE_CURRENT_LIST_DIR}/../adapters/python/_stepkeep_command.py
  DESTINATION ${SKBUILD_PLATLIB_DIR} COMPONENT wheel)
stepkeep_install_in_wheel(stepkeep_c libstepkeep.so)
stepkeep_install_in_wheel(stepkeep_cli stepkeep)
# The module needs no library, and so no search path.
set(module _binding/$<TARGET_FILE_NAME:stepkeep_python>)
stepkeep_install_in_wheel(stepkeep_python ${module})
install(CODE "file(RPATH_REMOVE FILE [[${SKBUILD_PLATLIB_DIR}/stepkeep/${module}]])" COMPONENT wheel)
if(TARGET stepkeep_s3)
  stepkeep_install_in_wheel(stepkeep_s3 $<TARGET_FILE_NAME:stepkeep_s3>)
endif()
