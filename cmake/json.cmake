# Finds the headers of nlohmann-json: the system's, or else PyPI's, which pip installs.

find_path(HALFSTEP_JSON_INCLUDE nlohmann/json.hpp NO_CMAKE_FIND_ROOT_PATH)
# A compiler with a sysroot of its own, such as conda's, must not read /usr/include.
if(NOT HALFSTEP_JSON_INCLUDE OR NOT EXISTS ${HALFSTEP_JSON_INCLUDE}/nlohmann/json.hpp
   OR (HALFSTEP_JSON_INCLUDE STREQUAL "/usr/include"
       AND NOT "/usr/include" IN_LIST CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES))
  find_package(Python QUIET COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(u.find_spec('nlohmann_json').submodule_search_locations[0])"
    OUTPUT_VARIABLE package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(NOT EXISTS "${package}/include/nlohmann/json.hpp")
    message(FATAL_ERROR "halfstep needs nlohmann-json. Install nlohmann-json3-dev (Debian), or "
                        "run `pip install nlohmann-json==3.12.0`, or set HALFSTEP_JSON_INCLUDE.")
  endif()
  set(HALFSTEP_JSON_INCLUDE ${package}/include CACHE PATH "Where nlohmann/json.hpp is" FORCE)
endif()

function(halfstep_use_json target)
  target_include_directories(${target} SYSTEM PRIVATE ${HALFSTEP_JSON_INCLUDE})
endfunction()
