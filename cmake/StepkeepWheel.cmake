# Puts the libraries and the command into the Python wheel.

# Without the builder's search paths, unless KEEP_RPATH follows.
function(stepkeep_install_in_wheel target folder name)
  # A wheel holds no links, so the file itself gets the name.
  install(PROGRAMS $<TARGET_FILE:${target}> DESTINATION ${folder} RENAME ${name} COMPONENT wheel)
  if(NOT KEEP_RPATH IN_LIST ARGN)
    install(CODE "file(RPATH_REMOVE FILE [[${folder}/${name}]])" COMPONENT wheel)
  endif()
endfunction()

stepkeep_install_in_wheel(stepkeep_c ${SKBUILD_PLATLIB_DIR}/stepkeep libstepkeep.so)
if(TARGET stepkeep_s3)
  # The command must load the AWS SDK's OpenSSL, and not an older one of the system's.
  stepkeep_install_in_wheel(stepkeep_cli ${SKBUILD_SCRIPTS_DIR} stepkeep KEEP_RPATH)
  # The library and the command each look for the S3 part near themselves.
  foreach(folder ${SKBUILD_PLATLIB_DIR}/stepkeep ${SKBUILD_DATA_DIR}/lib)
    stepkeep_install_in_wheel(stepkeep_s3 ${folder} $<TARGET_FILE_NAME:stepkeep_s3> KEEP_RPATH)
  endforeach()
else()
  stepkeep_install_in_wheel(stepkeep_cli ${SKBUILD_SCRIPTS_DIR} stepkeep)
endif()
