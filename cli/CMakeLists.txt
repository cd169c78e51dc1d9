add_executable(halfstep_cli)
halfstep_batch(halfstep_cli all checkpoints.cpp machine.cpp main.cpp sizes.cpp terminal.cpp)
set_target_properties(halfstep_cli PROPERTIES OUTPUT_NAME halfstep)
halfstep_internal(halfstep_cli)
halfstep_use_json(halfstep_cli)
# All work is the library's, so optimising this would only slow the build.
target_compile_options(halfstep_cli PRIVATE -O0)
target_link_libraries(halfstep_cli PRIVATE halfstep::halfstep)

if(SKBUILD)
  install(TARGETS halfstep_cli RUNTIME DESTINATION ${SKBUILD_SCRIPTS_DIR})
elseif(NOT HALFSTEP_CUDA STREQUAL "EMULATED")
  install(TARGETS halfstep_cli)
endif()
