# The same tests, linked with copies of the host code in which each wait can be dropped at run time.
# The copies take the place of the library's objects. scripts/release-check/cuda-mutations.sh runs them.

add_executable(halfstep_cuda_mutants EXCLUDE_FROM_ALL)
halfstep_internal(halfstep_cuda_mutants)
target_compile_options(halfstep_cuda_mutants PRIVATE -O0)
target_link_libraries(halfstep_cuda_mutants PRIVATE halfstep_cuda_test_objects)

set(driver ${CMAKE_CURRENT_SOURCE_DIR}/mutations.py)
file(GLOB originals CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/backend/cuda/*.cpp
     ${PROJECT_SOURCE_DIR}/src/offload/*.cpp ${PROJECT_SOURCE_DIR}/src/zero/*.cpp)
list(FILTER originals EXCLUDE REGEX "/(absent|runtime)\\.cpp$")
foreach(original IN LISTS originals)
  cmake_path(GET original FILENAME name)
  add_custom_command(OUTPUT mutant_${name} DEPENDS ${original} ${driver} VERBATIM
    COMMAND python3 ${driver} copy ${original} mutant_${name})
  target_sources(halfstep_cuda_mutants PRIVATE mutant_${name})
endforeach()
