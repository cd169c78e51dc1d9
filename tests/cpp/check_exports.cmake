# Fails unless OBJECT exports TABLE and nothing else. The linker may hand any other symbol, such
# as an AVX-512 copy of an inline function, to code that runs on a processor without it.

execute_process(COMMAND ${NM} --extern-only --defined-only --demangle ${OBJECT}
  OUTPUT_VARIABLE listing OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
string(REPLACE "\n" ";" symbols "${listing}")
list(TRANSFORM symbols REPLACE "^[0-9a-f]+ . " "")
list(FILTER symbols EXCLUDE REGEX "__odr_asan|__asan_|__gxx_personality|__clang_call_terminate")
if(NOT symbols STREQUAL "halfstep::cpu::${TABLE}")
  message(FATAL_ERROR "${OBJECT} must export only ${TABLE}, but exports:\n${listing}")
endif()
