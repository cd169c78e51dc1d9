# halfstep::mpi and halfstep::nccl. Each is a library of its own, so that only its users need the
# engine. Sets HALFSTEP_ENGINES to those that are built.

set(HALFSTEP_MPI AUTO CACHE STRING "Build halfstep::mpi: AUTO (if MPI is found), ON or OFF")
set(HALFSTEP_NCCL AUTO CACHE STRING "Build halfstep::nccl: AUTO (if NCCL is found), ON or OFF")
set(HALFSTEP_ENGINES "")

# halfstep_engine(<name> <what it needs, in words> <the targets that provide that>...)
function(halfstep_engine name needs)
  string(TOUPPER ${name} upper)
  if(SKBUILD OR NOT HALFSTEP_${upper})
    return()
  endif()
  foreach(dependency IN LISTS ARGN)
    if(TARGET ${dependency})
      continue()
    elseif(NOT HALFSTEP_${upper} STREQUAL "AUTO")
      message(FATAL_ERROR "HALFSTEP_${upper} is ${HALFSTEP_${upper}}, but that needs ${needs}.")
    endif()
    message(STATUS "halfstep: halfstep::${name} is left out, since it needs ${needs}")
    return()
  endforeach()

  add_library(halfstep_${name} STATIC ${PROJECT_SOURCE_DIR}/src/comm/${name}.cpp)
  add_library(halfstep::${name} ALIAS halfstep_${name})
  set_target_properties(halfstep_${name} PROPERTIES EXPORT_NAME ${name})
  halfstep_internal(halfstep_${name})
  target_link_libraries(halfstep_${name} PUBLIC halfstep ${ARGN})
  target_compile_definitions(halfstep PRIVATE HALFSTEP_WITH_${upper})
  set(HALFSTEP_ENGINES ${HALFSTEP_ENGINES} ${name} PARENT_SCOPE)
endfunction()

if(HALFSTEP_MPI AND NOT SKBUILD)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI 3 QUIET COMPONENTS CXX)
endif()
if(MPI_CXX_FOUND)
  set(mpi_target MPI::MPI_CXX)
else()
  set(mpi_target absent)
endif()
halfstep_engine(mpi "MPI 3 (on Debian, libopenmpi-dev)" ${mpi_target})

set(nccl_targets absent)
if(HALFSTEP_CUDA STREQUAL "EMULATED")
  set(nccl_targets halfstep_nccl_stub)
elseif(HALFSTEP_NCCL AND HALFSTEP_WITH_CUDA AND NOT SKBUILD)
  include(${CMAKE_CURRENT_LIST_DIR}/find_nccl.cmake)
  set(nccl_targets NCCL::nccl CUDA::cudart_static)
endif()
halfstep_engine(nccl "nvcc, and NCCL 2.14 or later (NCCL_ROOT says where)" ${nccl_targets})

# halfstep_mpi_test(<name> <ranks> <program's target> <arguments>...)
function(halfstep_mpi_test name ranks target)
  add_test(NAME ${name} COMMAND ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} ${ranks}
                                $<TARGET_FILE:${target}> ${ARGN})
  # For Open MPI: in a container as root, on any number of cores, and never off this machine.
  set(environment
    OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
    OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
    OMPI_MCA_hwloc_base_binding_policy=none
    OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader OMPI_MCA_osc=sm OMPI_MCA_oob_tcp_if_include=lo
    OMPI_MCA_btl_vader_single_copy_mechanism=none)
  set_tests_properties(${name} PROPERTIES TIMEOUT 180 ENVIRONMENT "${environment}")
endfunction()
