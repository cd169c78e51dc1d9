# Several ranks. Layouts are tested on threads, and conformance.cpp runs over every communicator.

function(halfstep_parallel_settings target)
  halfstep_internal(${target})
  target_compile_options(${target} PRIVATE -O0)
  target_link_libraries(${target} PRIVATE halfstep_test_support Threads::Threads ${ARGN})
endfunction()

find_package(Threads REQUIRED)
add_library(halfstep_conformance OBJECT)
halfstep_batch(halfstep_conformance conformance comm/conformance.cpp support/zero_model.cpp)
halfstep_parallel_settings(halfstep_conformance)

add_executable(halfstep_parallel_tests)
halfstep_batch(halfstep_parallel_tests all
  ranks_main.cpp support/sites.cpp layout/layouts_test.cpp monitor/stragglers_test.cpp
  step/averaging_test.cpp step/factors_test.cpp step/muon_test.cpp
  step/ranks_test.cpp zero/nodes_test.cpp
  zero/passes_test.cpp zero/rules_test.cpp zero/zero_test.cpp)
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
  add_executable(halfstep_mpi_tests comm/mpi_test.cpp)
  halfstep_parallel_settings(halfstep_mpi_tests halfstep_conformance halfstep::mpi)
  foreach(ranks 1 2 3)
    halfstep_mpi_test(mpi_on_${ranks}_ranks ${ranks} halfstep_mpi_tests --gtest_brief=1
                      --gtest_filter=-MpiFailure.*:MpiNodes.*)
  endforeach()
  halfstep_mpi_test(mpi_on_2_nodes 4 halfstep_mpi_tests --gtest_brief=1 --gtest_filter=MpiNodes.*)
  halfstep_mpi_test(mpi_failures 2 halfstep_mpi_tests --gtest_brief=1 --gtest_filter=MpiFailure.*)
endif()

if(TARGET halfstep::nccl)
  add_executable(halfstep_nccl_tests comm/nccl_test.cpp)
  halfstep_parallel_settings(halfstep_nccl_tests halfstep_conformance halfstep::nccl)
  add_test(NAME halfstep_nccl_tests COMMAND halfstep_nccl_tests --gtest_brief=1)
  set_tests_properties(halfstep_nccl_tests PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 180
                       ENVIRONMENT "NCCL_SOCKET_IFNAME=lo;NCCL_IB_DISABLE=1")
elseif(HALFSTEP_WITH_CUDA AND NOT HALFSTEP_CUDA STREQUAL "EMULATED")
  add_test(NAME halfstep_nccl_tests COMMAND ${CMAKE_COMMAND} -E echo "Built without NCCL.")
  set_tests_properties(halfstep_nccl_tests PROPERTIES SKIP_REGULAR_EXPRESSION "without NCCL")
endif()
