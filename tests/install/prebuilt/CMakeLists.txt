# Gives the wheel's own install rules the programs in BUILT, so that a test need not compile them.
cmake_minimum_required(VERSION 3.25)
project(prebuilt LANGUAGES NONE)

add_executable(stepkeep_cli IMPORTED)
set_target_properties(stepkeep_cli PROPERTIES IMPORTED_LOCATION ${BUILT}/bin/stepkeep)
file(REAL_PATH ${BUILT}/lib/libstepkeep.so library)
add_library(stepkeep_c UNKNOWN IMPORTED)
set_target_properties(stepkeep_c PROPERTIES IMPORTED_LOCATION ${library})
add_library(stepkeep_python UNKNOWN IMPORTED)
set_target_properties(stepkeep_python PROPERTIES
  IMPORTED_LOCATION ${BUILT}/lib/python/catcher.abi3.so)
file(GLOB s3_library ${BUILT}/lib/libstepkeep_s3.so.*)
if(s3_library)
  add_library(stepkeep_s3 UNKNOWN IMPORTED)
  set_target_properties(stepkeep_s3 PROPERTIES IMPORTED_LOCATION ${s3_library})
endif()
include(../../../cmake/StepkeepWheel.cmake)
