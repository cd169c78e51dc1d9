# Builds alone against an installed halfstep:
#   cmake -S examples/cpp -B build/fit -DCMAKE_PREFIX_PATH=<prefix> && cmake --build build/fit
cmake_minimum_required(VERSION 3.24)
project(halfstep_examples LANGUAGES CXX)

if(NOT TARGET halfstep::halfstep)
  find_package(halfstep REQUIRED)
endif()

add_executable(fit fit.cpp)
target_link_libraries(fit PRIVATE halfstep::halfstep)

if(HALFSTEP_TESTS)
  add_test(NAME example_fit COMMAND fit)
endif()

if(TARGET halfstep::mpi)
  add_executable(fit_mpi fit_mpi.cpp)
  target_link_libraries(fit_mpi PRIVATE halfstep::mpi)
  if(HALFSTEP_TESTS)
    halfstep_mpi_test(example_fit_mpi 2 fit_mpi)
  endif()
endif()
