add_executable(setup_scale setup_scale.cpp)
halfstep_internal(setup_scale)
target_include_directories(setup_scale PRIVATE ${PROJECT_SOURCE_DIR}/tests/cpp)
target_link_libraries(setup_scale PRIVATE halfstep Threads::Threads)
