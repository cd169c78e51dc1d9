cmake_minimum_required(VERSION 3.25)
project(halfstep VERSION 0.1.0 LANGUAGES CXX
        DESCRIPTION "The mixed-precision optimizer step in two passes over memory")

option(HALFSTEP_PYTHON "Build the Python extension" OFF)
option(HALFSTEP_CLI "Build the halfstep program" ${PROJECT_IS_TOP_LEVEL})
option(HALFSTEP_TESTS "Build the C++ tests and examples" OFF)
option(HALFSTEP_BATCHES "Compile several sources at once, which is much faster" ON)
set(HALFSTEP_CUDA AUTO CACHE STRING "AUTO (if nvcc is found), ON, OFF, or EMULATED for tests")
set(HALFSTEP_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

include(GNUInstallDirs)
include(cmake/flags.cmake)
include(cmake/json.cmake)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(Threads REQUIRED)

add_library(halfstep STATIC)
halfstep_batch(halfstep core
  src/core/strides.cpp
  src/core/tensor.cpp
  src/core/text.cpp
  src/math/catalogue.cpp
  src/math/convert.cpp
  src/math/loss_scale.cpp
  src/backend/backend.cpp
  src/backend/cpu/cpu_backend.cpp
  src/backend/cpu/dispatch.cpp
  src/backend/cpu/host_memory.cpp
  src/backend/cpu/passes.cpp
  src/backend/cpu/staging.cpp
  src/backend/cpu/threads.cpp
  src/backend/cpu/tools.cpp)
halfstep_batch(halfstep text
  src/core/characters.cpp
  src/core/paths.cpp)
halfstep_batch(halfstep layout
  src/comm/collectives.cpp
  src/comm/communicator.cpp
  src/layout/directory.cpp
  src/layout/layout.cpp
  src/layout/part.cpp
  src/layout/partition.cpp)
halfstep_batch(halfstep health
  src/health/growth.cpp
  src/health/json_line.cpp
  src/health/log_file.cpp
  src/health/log_lines.cpp
  src/health/replicas.cpp
  src/health/roster.cpp
  src/health/story.cpp
  src/health/underflow.cpp
  src/health/words.cpp)
halfstep_batch(halfstep stragglers
  src/health/stragglers/stragglers.cpp
  src/health/stragglers/judge.cpp
  src/health/stragglers/text.cpp
  src/health/stragglers/timeline.cpp)
halfstep_batch(halfstep zero
  src/zero/broadcast.cpp
  src/zero/buckets.cpp
  src/zero/gatherer.cpp
  src/zero/header_exchange.cpp
  src/zero/parcel.cpp
  src/zero/reducer.cpp
  src/zero/rounds.cpp
  src/zero/shards.cpp
  src/zero/sharing.cpp)
halfstep_batch(halfstep step
  src/step/optimizer.cpp
  src/step/optimizer_log.cpp
  src/step/optimizer_norms.cpp
  src/step/optimizer_state.cpp
  src/step/optimizer_zero.cpp
  src/step/averaging.cpp
  src/step/external.cpp
  src/step/factors.cpp
  src/step/formats.cpp
  src/step/journal.cpp
  src/step/loss_scaling.cpp
  src/step/meeting.cpp
  src/step/norms.cpp
  src/step/ops.cpp
  src/step/options.cpp
  src/step/parameters.cpp
  src/step/plan.cpp
  src/step/reporting.cpp
  src/step/run_log.cpp
  src/step/state.cpp
  src/step/stepper.cpp
  src/step/stepper_setup.cpp
  src/step/team.cpp
  src/step/team_vetting.cpp
  src/step/watch.cpp
  src/step/workbench.cpp)
halfstep_batch(halfstep format
  src/checkpoint/archive.cpp
  src/checkpoint/elements.cpp
  src/checkpoint/export.cpp
  src/checkpoint/files.cpp
  src/checkpoint/inspect.cpp
  src/checkpoint/manifest.cpp
  src/checkpoint/manifest_read.cpp
  src/checkpoint/manifest_write.cpp
  src/checkpoint/porter.cpp
  src/checkpoint/safetensors.cpp)
halfstep_batch(halfstep checkpoint
  src/checkpoint/coded.cpp
  src/checkpoint/folder.cpp
  src/checkpoint/load.cpp
  src/checkpoint/matching.cpp
  src/checkpoint/portions.cpp
  src/checkpoint/proof.cpp
  src/checkpoint/rank_file.cpp
  src/checkpoint/save.cpp
  src/checkpoint/save_plan.cpp)
add_library(halfstep::halfstep ALIAS halfstep)
halfstep_internal(halfstep)
halfstep_use_json(halfstep)
target_compile_features(halfstep PUBLIC cxx_std_20)
target_compile_definitions(halfstep PRIVATE HALFSTEP_VERSION="${PROJECT_VERSION}")
target_include_directories(halfstep PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(halfstep PRIVATE OpenMP::OpenMP_CXX Threads::Threads)

include(cmake/cpu_kernels.cmake)
include(cmake/cuda.cmake)
include(cmake/comm.cmake)

if(HALFSTEP_CLI)
  add_subdirectory(cli)
endif()
if(HALFSTEP_PYTHON)
  add_subdirectory(python/bindings)
endif()
if(NOT SKBUILD AND NOT HALFSTEP_CUDA STREQUAL "EMULATED")
  include(cmake/install.cmake)
endif()
if(HALFSTEP_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  if(HALFSTEP_WITH_CUDA)
    add_subdirectory(tests/cuda)
  endif()
  add_subdirectory(tests/parallel)
  add_subdirectory(tests/checkpoint)
  if(HALFSTEP_SANITIZE STREQUAL "thread")
    add_subdirectory(tests/threads)
  endif()
  add_subdirectory(examples/cpp)
endif()
