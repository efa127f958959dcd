# Puts the library and the command into the Python wheel, without the builder's search paths.

function(stepkeep_install_in_wheel target folder name)
  # A wheel holds no links, so the file itself gets the name.
  install(PROGRAMS $<TARGET_FILE:${target}> DESTINATION ${folder} RENAME ${name} COMPONENT wheel)
  install(CODE "file(RPATH_REMOVE FILE [[${folder}/${name}]])" COMPONENT wheel)
endfunction()

stepkeep_install_in_wheel(stepkeep_c ${SKBUILD_PLATLIB_DIR}/stepkeep libstepkeep.so)
stepkeep_install_in_wheel(stepkeep_cli ${SKBUILD_SCRIPTS_DIR} stepkeep)

# The S3 part keeps its path to the AWS SDK. Each of the two programs looks for it near itself.
if(TARGET stepkeep_s3)
  foreach(folder ${SKBUILD_PLATLIB_DIR}/stepkeep ${SKBUILD_DATA_DIR}/lib)
    install(PROGRAMS $<TARGET_FILE:stepkeep_s3> DESTINATION ${folder} COMPONENT wheel)
  endforeach()
endif()
