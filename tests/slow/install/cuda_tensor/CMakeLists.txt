cmake_minimum_required(VERSION 3.24)
project(cuda_tensor LANGUAGES CXX)

find_package(halfstep REQUIRED)
add_executable(cuda_tensor main.cpp)
target_link_libraries(cuda_tensor PRIVATE halfstep::halfstep)
