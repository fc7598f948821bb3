cmake_minimum_required(VERSION 3.19)
project(libtorch_tests LANGUAGES CXX)

# First, so that the example has to find the package by itself.
add_subdirectory(../../examples/libtorch example)

find_package(highway_ext REQUIRED)
add_executable(test_api test_api.cpp)
target_compile_options(test_api PRIVATE -Wall -Wextra)
target_link_libraries(test_api PRIVATE highway_ext::highway_ext)
