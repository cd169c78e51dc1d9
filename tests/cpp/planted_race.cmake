# Only under ThreadSanitizer, which must still see a race between OpenMP's ranges.

add_executable(halfstep_planted_race backend/cpu/planted_race.cpp)
halfstep_internal(halfstep_planted_race)
target_link_libraries(halfstep_planted_race PRIVATE halfstep)
add_test(NAME a_planted_race_is_caught COMMAND halfstep_planted_race)
set_tests_properties(a_planted_race_is_caught PROPERTIES
                     PASS_REGULAR_EXPRESSION "SUMMARY: ThreadSanitizer: data race [^\n]*planted_race.cpp")
