# What the CUDA back end must do beyond the suite in step/, on a GPU or on the emulator.

set(emulated OFF)
set(sources
  decide_test.cpp
  graphs_test.cpp
  health_test.cpp
  jobs_test.cpp
  low_precision_test.cpp
  main.cpp
  muon_test.cpp
  offload_test.cpp
  same_bits_test.cpp
  streams_test.cpp
  trial.cpp
  zero_test.cpp)
if(HALFSTEP_CUDA STREQUAL "EMULATED")
  set(emulated ON)
  list(APPEND sources costs_test.cpp emulator_test.cpp failures_test.cpp stragglers_test.cpp)
endif()

add_library(halfstep_cuda_test_objects OBJECT)
halfstep_batch(halfstep_cuda_test_objects all ${sources})
halfstep_internal(halfstep_cuda_test_objects)
target_compile_options(halfstep_cuda_test_objects PRIVATE -O0)
find_package(Threads REQUIRED)
target_link_libraries(halfstep_cuda_test_objects PUBLIC halfstep_test_support Threads::Threads)

add_executable(halfstep_cuda_tests)
target_link_libraries(halfstep_cuda_tests PRIVATE halfstep_cuda_test_objects)
add_test(NAME halfstep_cuda_tests COMMAND halfstep_cuda_tests --gtest_brief=1)
set_tests_properties(halfstep_cuda_tests PROPERTIES SKIP_RETURN_CODE 77)

if(emulated)
  include(mutants.cmake)
endif()
