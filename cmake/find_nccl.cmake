# Makes the target NCCL::nccl if NCCL is in NCCL_ROOT, in the CUDA toolkit or on the system.

if(NOT TARGET NCCL::nccl)
  set(halfstep_nccl_hints ${NCCL_ROOT} $ENV{NCCL_ROOT} ${CUDAToolkit_BIN_DIR}/..)
  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${halfstep_nccl_hints} PATH_SUFFIXES include)
  # NVIDIA's wheel has only the versioned name.
  find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2 NAMES_PER_DIR HINTS ${halfstep_nccl_hints}
               PATH_SUFFIXES lib lib64)
  if(NCCL_INCLUDE_DIR AND NCCL_LIBRARY)
    # Non-blocking communicators came with 2.14.
    file(STRINGS ${NCCL_INCLUDE_DIR}/nccl.h halfstep_nccl_is_recent REGEX ncclInProgress)
    if(halfstep_nccl_is_recent)
      add_library(NCCL::nccl UNKNOWN IMPORTED GLOBAL)
      set_target_properties(NCCL::nccl PROPERTIES IMPORTED_LOCATION ${NCCL_LIBRARY}
                            INTERFACE_INCLUDE_DIRECTORIES ${NCCL_INCLUDE_DIR})
    endif()
  endif()
endif()
