# Puts the library and the command into the Python wheel, without the builder's search paths.

function(stepkeep_install_in_wheel target folder name)
  # A wheel holds no links, so the file itself gets the name.
  install(PROGRAMS $<TARGET_FILE:${target}> DESTINATION ${folder} RENAME ${name} COMPONENT wheel)
  install(CODE "file(RPATH_REMOVE FILE [[${folder}/${name}]])" COMPONENT wheel)
endfunction()

stepkeep_install_in_wheel(stepkeep_c ${SKBUILD_PLATLIB_DIR}/stepkeep libstepkeep.so)
stepkeep_install_in_wheel(stepkeep_cli ${SKBUILD_SCRIPTS_DIR} stepkeep)
