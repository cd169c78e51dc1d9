# Which GPUs the CUDA back end is compiled for.

# Sets <result> to the compute capabilities of this machine's cards that halfstep supports, as in
# 86;90. It is empty where there is no driver.
function(halfstep_find_cards result)
  # WSL keeps the program off root's PATH.
  find_program(smi nvidia-smi PATHS /usr/lib/wsl/lib NO_CACHE)
  set(cards "")
  if(smi)
    execute_process(COMMAND ${smi} --query-gpu=compute_cap --format=csv,noheader TIMEOUT 60
                    RESULT_VARIABLE failed OUTPUT_VARIABLE answer ERROR_QUIET)
    if(NOT failed)
      string(REGEX MATCHALL "[0-9]+\\.[0-9]" capabilities "${answer}")
      foreach(capability IN LISTS capabilities)
        if(capability VERSION_GREATER_EQUAL 7.5)
          string(REPLACE "." "" card ${capability})
          list(APPEND cards ${card})
        endif()
      endforeach()
      list(REMOVE_DUPLICATES cards)
    endif()
  endif()
  set(${result} "${cards}" PARENT_SCOPE)
endfunction()

# halfstep_architectures(<result> <nvcc> <cards>...)
# Sets <result> to CMake's names for the code that serves those cards, or every card if none is given.
function(halfstep_architectures result nvcc)
  execute_process(COMMAND ${nvcc} --list-gpu-code OUTPUT_VARIABLE listing)
  string(REGEX MATCHALL "[0-9]+" known "${listing}")
  set(cards ${ARGN})
  set(architectures "")
  if(NOT cards)
    # Machine code also runs on the later cards of its major version.
    set(cards 80 90 100 120)
    set(architectures 75)
  endif()
  foreach(card IN LISTS cards)
    if(card IN_LIST known)
      list(APPEND architectures ${card}-real)
    elseif(NOT 75 IN_LIST architectures)
      list(APPEND architectures 75)  # With its PTX, which the driver of any newer card can compile.
    endif()
  endforeach()
  if(75 IN_LIST architectures)
    list(REMOVE_ITEM architectures 75-real)
  endif()
  set(${result} ${architectures} PARENT_SCOPE)
endfunction()
