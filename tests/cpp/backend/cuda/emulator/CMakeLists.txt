# A CUDA runtime and device in plain C++, on which the back end's own sources run.

add_library(halfstep_cuda_emulator STATIC
  call.cpp
  events.cpp
  fiber.cpp
  graphs.cpp
  grid.cpp
  launch.cpp
  regions.cpp
  shared_memory.cpp
  streams.cpp)
halfstep_internal(halfstep_cuda_emulator)
target_include_directories(halfstep_cuda_emulator PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
# A device refuses a misaligned access, and a processor does not. Kernels are also written for a
# compiler that lets one type's memory be read as another's.
target_compile_options(halfstep_cuda_emulator INTERFACE -fno-strict-aliasing)
if(NOT HALFSTEP_SANITIZE MATCHES "undefined")
  target_compile_options(halfstep_cuda_emulator INTERFACE
    -fsanitize=alignment -fsanitize-undefined-trap-on-error)
endif()
# The scheduler runs at every barrier of every thread, and holds nothing for a sanitizer to find.
if(HALFSTEP_SANITIZE)
  set_source_files_properties(fiber.cpp grid.cpp PROPERTIES
    COMPILE_OPTIONS "-O2;-fno-sanitize=undefined,thread")
endif()

# NCCL on the emulator's streams, between threads or processes.
add_library(halfstep_nccl_stub STATIC)
halfstep_batch(halfstep_nccl_stub nccl
  nccl/collectives.cpp nccl/communicators.cpp nccl/mailbox.cpp nccl/operation.cpp)
halfstep_internal(halfstep_nccl_stub)
target_compile_options(halfstep_nccl_stub PRIVATE -O1)
target_link_libraries(halfstep_nccl_stub PUBLIC halfstep_cuda_emulator Threads::Threads)
