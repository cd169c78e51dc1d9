# A log may have millions of lines, so the reader is optimised.
add_library(halfstep_log_reader OBJECT)
halfstep_batch(halfstep_log_reader reader
  report/layers.cpp report/reader.cpp report/run.cpp report/words.cpp)
halfstep_internal(halfstep_log_reader)
halfstep_use_json(halfstep_log_reader)
target_compile_options(halfstep_log_reader PRIVATE -O2)
target_link_libraries(halfstep_log_reader PRIVATE halfstep::halfstep)

add_executable(halfstep_cli)
halfstep_batch(halfstep_cli all
  arguments.cpp checkpoints.cpp machine.cpp main.cpp bench.cpp plan.cpp terminal.cpp
  report/axis.cpp report/chart.cpp report/command.cpp report/heat_map.cpp report/page.cpp
  report/summary.cpp)
set_target_properties(halfstep_cli PROPERTIES OUTPUT_NAME halfstep)
halfstep_internal(halfstep_cli)
halfstep_use_json(halfstep_cli)
# The commands do no heavy work themselves, so optimising them would only slow the build.
target_compile_options(halfstep_cli PRIVATE -O0)
target_link_libraries(halfstep_cli PRIVATE halfstep_log_reader halfstep::halfstep)

if(HALFSTEP_CLI_STATIC_OPENMP)
  # The archive comes before the shared library that halfstep names, which is then not needed.
  target_link_libraries(halfstep_cli PRIVATE -l:libgomp.a ${CMAKE_DL_LIBS})
  target_link_options(halfstep_cli PRIVATE LINKER:--as-needed)
endif()

if(SKBUILD)
  install(TARGETS halfstep_cli RUNTIME DESTINATION ${SKBUILD_SCRIPTS_DIR})
elseif(NOT HALFSTEP_CUDA STREQUAL "EMULATED")
  install(TARGETS halfstep_cli)
endif()
