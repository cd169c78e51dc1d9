# The folders mirror src/. halfstep_tests has the tests of one process: step/ and ops/ on every
# Target, backend/cpu/ on every kernel table, and math/ on the formulas alone.

if(NOT CMAKE_CROSSCOMPILING)
  find_package(GTest QUIET GLOBAL)
endif()
if(NOT TARGET GTest::gtest)
  set(HALFSTEP_GTEST_SOURCE /usr/src/googletest CACHE PATH "GoogleTest's sources")
  set(gtest ${HALFSTEP_GTEST_SOURCE}/googletest)
  if(NOT EXISTS ${gtest}/src/gtest-all.cc)
    message(FATAL_ERROR "The tests need GoogleTest. Install it (on Debian, libgtest-dev), "
                        "or set HALFSTEP_GTEST_SOURCE to its sources.")
  endif()
  find_package(Threads REQUIRED)
  add_library(halfstep_gtest STATIC ${gtest}/src/gtest-all.cc)
  target_include_directories(halfstep_gtest SYSTEM PUBLIC ${gtest}/include PRIVATE ${gtest})
  target_compile_options(halfstep_gtest PRIVATE -O0)
  target_link_libraries(halfstep_gtest PUBLIC Threads::Threads)
  add_library(GTest::gtest ALIAS halfstep_gtest)
endif()

# All test programs share this.
add_library(halfstep_test_support STATIC support/float_modes.cpp support/target.cpp support/values.cpp)
halfstep_internal(halfstep_test_support)
target_compile_options(halfstep_test_support PRIVATE -O1)
target_include_directories(halfstep_test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(halfstep_test_support PUBLIC halfstep GTest::gtest OpenMP::OpenMP_CXX)
if(NOT HALFSTEP_WITH_CUDA)
  target_sources(halfstep_test_support PRIVATE support/no_cuda.cpp)
elseif(HALFSTEP_CUDA STREQUAL "EMULATED")
  target_sources(halfstep_test_support PRIVATE support/cuda.cpp)
  target_compile_definitions(halfstep_test_support PUBLIC HALFSTEP_TESTS_EMULATE_CUDA)
  target_link_libraries(halfstep_test_support PUBLIC halfstep_cuda_emulator)
else()
  target_sources(halfstep_test_support PRIVATE support/cuda.cpp)
  target_link_libraries(halfstep_test_support PUBLIC CUDA::cudart_static)
endif()

# Vectors wider than the registers take minutes to optimise fully.
halfstep_kernels(wide vector_portable.h 16 -O1)

add_library(halfstep_test_rig OBJECT support/allocations.cpp support/rig.cpp)
halfstep_internal(halfstep_test_rig)
target_compile_options(halfstep_test_rig PRIVATE -O1)
target_link_libraries(halfstep_test_rig PUBLIC halfstep_test_support)

add_executable(halfstep_tests)
halfstep_batch(halfstep_tests api
  step/accuracy_test.cpp
  step/averages_test.cpp
  step/errors_test.cpp
  step/external_test.cpp
  step/formats_test.cpp
  step/non_finite_test.cpp
  ops/ops_test.cpp
  step/parameters_test.cpp
  step/rules_test.cpp
  step/run_test.cpp)
halfstep_batch(halfstep_tests rest
  backend/cpu/conversions_test.cpp
  backend/cpu/low_precision_test.cpp
  backend/cpu/same_bits_test.cpp
  backend/cpu/segments_test.cpp
  math/codes_test.cpp
  math/loss_scale_test.cpp
  math/sums_test.cpp
  main.cpp)
# Optimising GoogleTest's macros takes far longer than running them.
target_compile_options(halfstep_tests PRIVATE -O0)
halfstep_internal(halfstep_tests)
target_link_libraries(halfstep_tests PRIVATE halfstep_test_rig halfstep_kernels_wide)
if(HALFSTEP_SANITIZE MATCHES "address|thread")
  target_compile_definitions(halfstep_test_rig PUBLIC HALFSTEP_SANITIZER_OWNS_HEAP)
endif()

set(arguments --gtest_brief=1)
if(CMAKE_CROSSCOMPILING_EMULATOR)
  list(APPEND arguments --gtest_filter=-*Large*)
endif()
add_test(NAME halfstep_tests COMMAND halfstep_tests ${arguments})

foreach(name IN LISTS HALFSTEP_CPU_TARGETS)
  add_test(NAME ${name}_kernels_export_only_their_table
    COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DTABLE=kernels_${name}
            -DOBJECT=$<TARGET_OBJECTS:halfstep_kernels_${name}>
            -P ${CMAKE_CURRENT_SOURCE_DIR}/check_exports.cmake)
endforeach()

include(ranks.cmake)
add_subdirectory(checkpoint)
if(HALFSTEP_WITH_CUDA)
  add_subdirectory(backend/cuda)
endif()
if(HALFSTEP_SANITIZE STREQUAL "thread")
  include(planted_race.cmake)
endif()
