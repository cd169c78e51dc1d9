# Checkpoints, on ranks that are threads. scripts/check/fuzz.sh builds fuzz/.

add_executable(halfstep_checkpoint_tests)
halfstep_batch(halfstep_checkpoint_tests all
  main.cpp disk.cpp crash_test.cpp damage_test.cpp formats_test.cpp geometry_test.cpp
  network_test.cpp resume_test.cpp rules_test.cpp scale_test.cpp ../support/sites.cpp ../support/zero_model.cpp)
halfstep_parallel_settings(halfstep_checkpoint_tests)
if(HALFSTEP_WITH_CUDA)
  target_compile_definitions(halfstep_checkpoint_tests PRIVATE HALFSTEP_TESTS_HAVE_CUDA)
endif()
target_compile_definitions(halfstep_checkpoint_tests PRIVATE
  HALFSTEP_TEST_DATA="${PROJECT_SOURCE_DIR}/tests/data")
foreach(call fallocate flock fstat fsync mkdir open opendir pread pwrite rename stat unlink)
  target_link_options(halfstep_checkpoint_tests PRIVATE LINKER:--wrap=${call})
endforeach()
add_test(NAME halfstep_checkpoint_tests COMMAND halfstep_checkpoint_tests --gtest_brief=1)
# Ranks outnumber cores, and idle pools would spin.
set_tests_properties(halfstep_checkpoint_tests PROPERTIES ENVIRONMENT OMP_WAIT_POLICY=passive)
