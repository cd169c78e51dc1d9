# The flags of everything that is built from the library's private headers.

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "halfstep needs GCC or Clang, for their vector extensions.")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

if(HALFSTEP_SANITIZE)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=${HALFSTEP_SANITIZE}>"
    "$<$<COMPILE_LANGUAGE:CXX>:-fno-sanitize-recover=all;-fno-omit-frame-pointer>")
  add_link_options(-fsanitize=${HALFSTEP_SANITIZE})
endif()

function(halfstep_internal target)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  # The same bits on every target need every product and sum rounded as written.
  set(flags -fno-fast-math -ffp-contract=off -fno-math-errno -fno-trapping-math
            -Wall -Wextra -Wshadow -Wno-psabi)
  # A user's newer compiler must not fail an install, even in the user's CI.
  if("$ENV{HALFSTEP_WERROR}" STREQUAL "true")
    list(APPEND flags -Werror)
  endif()
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${flags}>")
endfunction()

# halfstep_batch(<target> <batch's name> <sources>...)
# Most of a source's time goes into the standard headers, so a batch is compiled as one file.
function(halfstep_batch target name)
  target_sources(${target} PRIVATE ${ARGN})
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${HALFSTEP_BATCHES} UNITY_BUILD_MODE GROUP)
  # Clang's analyzer looks into included sources only from a file of such a name.
  set_source_files_properties(${ARGN} PROPERTIES UNITY_GROUP UnifiedSource_${name})
  # GCC takes a batch's sources for headers.
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>")
endfunction()
