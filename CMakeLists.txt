cmake_minimum_required(VERSION 3.25)
project(halfstep VERSION 0.2.0 LANGUAGES CXX
        DESCRIPTION "The mixed-precision optimizer step in two passes over memory")

option(HALFSTEP_PYTHON "Build the Python extension" OFF)
option(HALFSTEP_CLI "Build the halfstep program" ${PROJECT_IS_TOP_LEVEL})
option(HALFSTEP_TESTS "Build the C++ tests and examples" OFF)
option(HALFSTEP_BATCHES "Compile several sources at once, which is much faster" ON)
option(HALFSTEP_CLI_STATIC_OPENMP "Link GCC's OpenMP runtime into the halfstep program" OFF)
set(HALFSTEP_CUDA AUTO CACHE STRING
    "AUTO (for this machine's GPUs, if any), ON, ALL (for every GPU), OFF, or EMULATED for tests")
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
  src/core/paths.cpp
  src/core/strides.cpp
  src/core/tensor.cpp
  src/core/text.cpp
  src/math/rule_table.cpp
  src/math/convert.cpp
  src/math/loss_scale.cpp
  src/backend/backend.cpp
  src/backend/cpu/cpu_backend.cpp
  src/backend/cpu/dispatch.cpp
  src/backend/cpu/host_memory.cpp
  src/backend/cpu/staging.cpp
  src/backend/cpu/threads.cpp
  src/backend/cpu/cpu_ops.cpp)
halfstep_batch(halfstep offload
  src/offload/background_update.cpp
  src/offload/file_window.cpp
  src/offload/host_gradients.cpp
  src/offload/offload_backend.cpp
  src/offload/state_file.cpp
  src/offload/weight_stager.cpp
  src/offload/worker.cpp)
halfstep_batch(halfstep layout
  src/comm/collectives.cpp
  src/comm/communicator.cpp
  src/layout/directory.cpp
  src/layout/layout.cpp
  src/layout/part.cpp
  src/layout/part_index.cpp
  src/layout/partition.cpp)
halfstep_batch(halfstep monitor
  src/monitor/gradient_monitor.cpp
  src/monitor/log_file.cpp
  src/monitor/messages.cpp
  src/monitor/replicas.cpp
  src/monitor/reporting.cpp
  src/monitor/run_log.cpp
  src/monitor/skip_history.cpp
  src/monitor/stats_gather.cpp
  src/monitor/step_monitor.cpp)
halfstep_batch(halfstep stragglers
  src/monitor/stragglers/stragglers.cpp
  src/monitor/stragglers/judge.cpp
  src/monitor/stragglers/text.cpp
  src/monitor/stragglers/timeline.cpp)
halfstep_batch(halfstep zero
  src/zero/async_collective.cpp
  src/zero/bucket_scheduler.cpp
  src/zero/buckets.cpp
  src/zero/gatherer.cpp
  src/zero/header_exchange.cpp
  src/zero/held_gradients.cpp
  src/zero/mean_measures.cpp
  src/zero/node_gather.cpp
  src/zero/node_sum.cpp
  src/zero/nodes.cpp
  src/zero/reducer.cpp
  src/zero/shard_plan.cpp)
halfstep_batch(halfstep muon
  src/muon/assignment.cpp
  src/muon/matrix_shape.cpp
  src/muon/newton_schulz.cpp
  src/muon/schedule.cpp
  src/step/matrix_update.cpp)
halfstep_batch(halfstep step
  src/step/all_reduce_sync.cpp
  src/step/device_context.cpp
  src/step/formats.cpp
  src/step/gradient_exchange.cpp
  src/step/loss_scaling.cpp
  src/step/norms.cpp
  src/step/optimizer.cpp
  src/step/options.cpp
  src/step/parallel_context.cpp
  src/step/parameters.cpp
  src/step/plan.cpp
  src/step/replica_validator.cpp
  src/step/offloading.cpp
  src/step/sleep.cpp
  src/step/stand_ins.cpp
  src/step/state.cpp
  src/step/update.cpp
  src/step/zero_sync.cpp
  src/ops/ops.cpp)
halfstep_batch(halfstep format
  src/checkpoint/archive.cpp
  src/checkpoint/elements.cpp
  src/checkpoint/export.cpp
  src/checkpoint/files.cpp
  src/checkpoint/inspect.cpp
  src/checkpoint/manifest.cpp
  src/checkpoint/host_stager.cpp
  src/checkpoint/pieces.cpp
  src/checkpoint/safetensors.cpp
  src/checkpoint/settings.cpp
  src/checkpoint/version_1.cpp
  src/checkpoint/volume.cpp
  src/monitor/log_lines.cpp)  # This batch already includes the slow nlohmann-json header.
halfstep_batch(halfstep checkpoint
  src/checkpoint/catalog.cpp
  src/checkpoint/coded.cpp
  src/checkpoint/file_bytes.cpp
  src/checkpoint/folder.cpp
  src/checkpoint/load.cpp
  src/checkpoint/masters.cpp
  src/checkpoint/matching.cpp
  src/checkpoint/local_parts.cpp
  src/checkpoint/proof.cpp
  src/checkpoint/rank_file.cpp
  src/checkpoint/save.cpp
  src/checkpoint/save_plan.cpp
  src/checkpoint/series.cpp
  src/checkpoint/shared_settings.cpp)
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
if(HALFSTEP_PYTHON AND HALFSTEP_CUDA STREQUAL "EMULATED")
  add_subdirectory(tests/simulator)
endif()
if(NOT SKBUILD AND NOT HALFSTEP_CUDA STREQUAL "EMULATED")
  include(cmake/install.cmake)
endif()
if(HALFSTEP_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_subdirectory(benchmarks)
  add_subdirectory(examples/cpp)
endif()
