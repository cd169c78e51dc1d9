# The CUDA back end: built by nvcc, built against the tests' emulator, or absent.
# Sets HALFSTEP_WITH_CUDA.

set(folder ${PROJECT_SOURCE_DIR}/src/backend/cuda)
set(cuda_host_sources cuda_backend.cpp event_clock.cpp gpu_backend.cpp gpu_ops.cpp
                      pinned_buffer.cpp queue.cpp runtime.cpp self_test.cpp side_stream.cpp tables.cpp)
set(cuda_kernel_sources average.cu copy.cu decide.cu jobs.cu low_precision.cu measure.cu stats.cu update.cu)
list(TRANSFORM cuda_host_sources PREPEND ${folder}/)
list(TRANSFORM cuda_kernel_sources PREPEND ${folder}/)

include(${CMAKE_CURRENT_LIST_DIR}/cuda_architectures.cmake)
set(architectures "${CMAKE_CUDA_ARCHITECTURES}")
if(NOT architectures)
  # CMake itself reads the variable only when a folder is first configured.
  set(architectures "$ENV{CUDAARCHS}")
endif()
set(cards "")
if(HALFSTEP_CUDA AND NOT HALFSTEP_CUDA MATCHES "^(ALL|EMULATED)$" AND NOT architectures)
  halfstep_find_cards(cards)
endif()

set(HALFSTEP_WITH_CUDA OFF)
if(HALFSTEP_CUDA STREQUAL "EMULATED")
  set(HALFSTEP_WITH_CUDA ON)
  add_subdirectory(${PROJECT_SOURCE_DIR}/tests/cpp/backend/cuda/emulator)
  set_source_files_properties(${cuda_kernel_sources} PROPERTIES LANGUAGE CXX)
  if(HALFSTEP_SANITIZE STREQUAL "thread")  # It cannot follow the emulator's fibers.
    set_source_files_properties(${cuda_kernel_sources} PROPERTIES COMPILE_OPTIONS -fno-sanitize=thread)
  endif()
  # The other sources keep the flags of every build, so that ccache has them already.
  add_library(halfstep_emulated OBJECT ${folder}/runtime.cpp)
  list(REMOVE_ITEM cuda_host_sources ${folder}/runtime.cpp)  # The mutants replace all others.
  halfstep_batch(halfstep_emulated host ${cuda_host_sources})
  target_sources(halfstep_emulated PRIVATE ${cuda_kernel_sources})
  halfstep_internal(halfstep_emulated)
  set(built_for emulated)
  target_compile_options(halfstep_emulated PRIVATE -O1 -Wno-unknown-pragmas)
  target_link_libraries(halfstep_emulated PRIVATE halfstep_cuda_emulator OpenMP::OpenMP_CXX)
  target_link_libraries(halfstep PRIVATE $<LINK_ONLY:halfstep_cuda_emulator>)
elseif(HALFSTEP_CUDA STREQUAL "AUTO" AND NOT architectures AND NOT cards)
  message(STATUS "halfstep: nvidia-smi shows no GPU of compute capability 7.5 or later, so the CUDA "
                 "back end is left out. HALFSTEP_CUDA=ON or CUDAARCHS builds it anyway")
elseif(HALFSTEP_CUDA)
  if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
    find_program(HALFSTEP_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda
                 PATH_SUFFIXES bin)
  else()
    set(HALFSTEP_NVCC ${CMAKE_CUDA_COMPILER} $ENV{CUDACXX})
    list(GET HALFSTEP_NVCC 0 HALFSTEP_NVCC)
  endif()
  set(nvcc_version 0)
  if(HALFSTEP_NVCC)
    execute_process(COMMAND ${HALFSTEP_NVCC} --version OUTPUT_VARIABLE nvcc_banner)
    if(nvcc_banner MATCHES "release ([0-9.]+)")
      set(nvcc_version ${CMAKE_MATCH_1})
    endif()
  endif()

  if(HALFSTEP_CUDA STREQUAL "AUTO" AND nvcc_version VERSION_GREATER_EQUAL 12
     AND NOT CMAKE_CUDA_HOST_COMPILER AND NOT DEFINED ENV{CUDAHOSTCXX})
    # An nvcc that rejects the system's compiler must not keep the CPU back end from installing.
    execute_process(COMMAND ${HALFSTEP_NVCC} -std=c++20 -x cu -E /dev/null
                    RESULT_VARIABLE rejected OUTPUT_QUIET ERROR_VARIABLE complaint)
    if(rejected)
      message(WARNING "halfstep: nvcc does not work here: ${complaint}")
      set(nvcc_version 0)
    endif()
  endif()

  # C++20 came with nvcc 12.
  if(nvcc_version VERSION_GREATER_EQUAL 12)
    set(HALFSTEP_WITH_CUDA ON)
    set(CMAKE_CUDA_COMPILER ${HALFSTEP_NVCC})
    if(NOT architectures)
      halfstep_architectures(architectures ${HALFSTEP_NVCC} ${cards})
    endif()
    set(CMAKE_CUDA_ARCHITECTURES ${architectures})
    list(JOIN architectures " " built_for)
    message(STATUS "halfstep: the CUDA back end is built for the architectures ${built_for}")
    enable_language(CUDA)
    find_package(CUDAToolkit REQUIRED)
    if(NOT CMAKE_CUDA20_STANDARD_COMPILE_OPTION)  # CMake learnt it in 3.25.2; Debian 12 has 3.25.1.
      set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
      set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
    endif()
    set_target_properties(halfstep PROPERTIES CUDA_STANDARD 20 CUDA_STANDARD_REQUIRED ON
      CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}" CUDA_RUNTIME_LIBRARY None)
    # The CPU's bits need every operation rounded as written, subnormals included.
    target_compile_options(halfstep PRIVATE
      "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--prec-div=true;--prec-sqrt=true;--ftz=false>")
    # The static runtime looks for the driver only when called, so the build loads without one.
    target_link_libraries(halfstep PRIVATE CUDA::cudart_static)
  elseif(HALFSTEP_CUDA STREQUAL "AUTO")
    message(WARNING "halfstep: no working nvcc 12 or later was found, so the CUDA back end is left out")
  else()
    message(FATAL_ERROR "HALFSTEP_CUDA is ${HALFSTEP_CUDA}, but no nvcc 12 or later was found. "
                        "Put it on PATH, or set CUDACXX.")
  endif()
endif()

# For the error on a card that the build has no code for.
set_source_files_properties(${folder}/runtime.cpp PROPERTIES
                            COMPILE_DEFINITIONS "HALFSTEP_CUDA_ARCHITECTURES=\"${built_for}\"")

if(TARGET halfstep_emulated)
  target_sources(halfstep PRIVATE $<TARGET_OBJECTS:halfstep_emulated>)
elseif(HALFSTEP_WITH_CUDA)
  list(REMOVE_ITEM cuda_host_sources ${folder}/runtime.cpp)  # It has a definition of its own.
  halfstep_batch(halfstep cuda ${cuda_host_sources})
  target_sources(halfstep PRIVATE ${folder}/runtime.cpp ${cuda_kernel_sources})
else()
  target_sources(halfstep PRIVATE ${folder}/absent.cpp)
endif()
