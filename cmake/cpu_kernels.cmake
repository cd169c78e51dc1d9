# Compiles the one kernel body for each instruction set of this architecture.

# halfstep_kernels(<name> <header in src/backend/cpu> <float lanes> <compiler flags>...)
function(halfstep_kernels name header width)
  set(target halfstep_kernels_${name})
  add_library(${target} OBJECT ${PROJECT_SOURCE_DIR}/src/backend/cpu/kernels.cpp)
  halfstep_internal(${target})
  target_compile_options(${target} PRIVATE ${ARGN})
  target_compile_definitions(${target} PRIVATE
    HALFSTEP_TARGET="${name}" HALFSTEP_TABLE=kernels_${name} HALFSTEP_WIDTH=${width}
    HALFSTEP_VECTOR_HEADER="backend/cpu/${header}")
endfunction()

set(HALFSTEP_CPU_TARGETS baseline)
halfstep_kernels(baseline vector_portable.h 4)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND HALFSTEP_CPU_TARGETS avx2 avx512)
  halfstep_kernels(avx2 vector_avx2.h 8 -mavx2 -mfma -mf16c)
  # GCC 12 warns of the placeholders inside its own AVX-512 intrinsics.
  halfstep_kernels(avx512 vector_avx512.h 16 -mavx2 -mfma -mf16c
    -mavx512f -mavx512bw -mavx512dq -mavx512vl
    "$<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized$<SEMICOLON>-Wno-uninitialized>")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  list(APPEND HALFSTEP_CPU_TARGETS neon)
  halfstep_kernels(neon vector_neon.h 4)
endif()

foreach(name IN LISTS HALFSTEP_CPU_TARGETS)
  target_sources(halfstep PRIVATE $<TARGET_OBJECTS:halfstep_kernels_${name}>)
endforeach()
