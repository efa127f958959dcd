# Instruments every target of this project, for STEPKEEP_SANITIZE and STEPKEEP_FUZZ.

if(STEPKEEP_SANITIZE)
  add_compile_options(-fsanitize=${STEPKEEP_SANITIZE} -fno-sanitize-recover=all
    -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${STEPKEEP_SANITIZE})
  add_compile_definitions(STEPKEEP_SANITIZED _GLIBCXX_ASSERTIONS)
endif()

if(STEPKEEP_FUZZ)
  if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
    message(FATAL_ERROR "STEPKEEP_FUZZ needs Clang, for libFuzzer")
  endif()
  add_compile_options(-fsanitize=fuzzer-no-link)
  add_link_options(-fsanitize=fuzzer-no-link)
endif()
