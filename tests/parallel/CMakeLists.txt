# Several ranks. Layouts are tested on threads, and conformance.cpp runs over every communicator.

function(halfstep_parallel_settings target)
  halfstep_internal(${target})
  target_compile_options(${target} PRIVATE -O0)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${target} PRIVATE halfstep_test_support Threads::Threads ${ARGN})
endfunction()

find_package(Threads REQUIRED)
add_library(halfstep_conformance OBJECT)
halfstep_batch(halfstep_conformance conformance conformance.cpp zero_model.cpp)
halfstep_parallel_settings(halfstep_conformance)

add_executable(halfstep_parallel_tests)
halfstep_batch(halfstep_parallel_tests all
  main.cpp sites.cpp averaging_test.cpp factors_test.cpp layouts_test.cpp rules_test.cpp
  steps_test.cpp stragglers_test.cpp zero_test.cpp)
halfstep_parallel_settings(halfstep_parallel_tests halfstep_conformance)
if(HALFSTEP_WITH_CUDA)
  target_compile_definitions(halfstep_parallel_tests PRIVATE HALFSTEP_TESTS_HAVE_CUDA)
endif()
set(arguments --gtest_brief=1)
if(CMAKE_CROSSCOMPILING_EMULATOR)
  list(APPEND arguments --gtest_filter=-*Large*)
endif()
add_test(NAME halfstep_parallel_tests COMMAND halfstep_parallel_tests ${arguments})

if(TARGET halfstep::mpi)
  add_executable(halfstep_mpi_tests mpi_test.cpp)
  halfstep_parallel_settings(halfstep_mpi_tests halfstep_conformance halfstep::mpi)
  foreach(ranks 1 2 3)
    halfstep_mpi_test(mpi_on_${ranks}_ranks ${ranks} halfstep_mpi_tests --gtest_brief=1
                      --gtest_filter=-MpiFailure.*)
  endforeach()
  halfstep_mpi_test(mpi_failures 2 halfstep_mpi_tests --gtest_brief=1 --gtest_filter=MpiFailure.*)
endif()

if(TARGET halfstep::nccl)
  add_executable(halfstep_nccl_tests nccl_test.cpp)
  halfstep_parallel_settings(halfstep_nccl_tests halfstep_conformance halfstep::nccl)
  add_test(NAME halfstep_nccl_tests COMMAND halfstep_nccl_tests --gtest_brief=1)
  set_tests_properties(halfstep_nccl_tests PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 180
                       ENVIRONMENT "NCCL_SOCKET_IFNAME=lo;NCCL_IB_DISABLE=1")
elseif(HALFSTEP_WITH_CUDA AND NOT HALFSTEP_CUDA STREQUAL "EMULATED")
  add_test(NAME halfstep_nccl_tests COMMAND ${CMAKE_COMMAND} -E echo "Built without NCCL.")
  set_tests_properties(halfstep_nccl_tests PROPERTIES SKIP_REGULAR_EXPRESSION "without NCCL")
endif()

add_subdirectory(${PROJECT_SOURCE_DIR}/benchmarks ${PROJECT_BINARY_DIR}/benchmarks)
