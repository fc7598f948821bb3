cmake_minimum_required(VERSION 3.19)
project(train_cnn LANGUAGES CXX)

find_package(highway_ext 0.1 REQUIRED)

add_executable(train_cnn train_cnn.cpp)
target_link_libraries(train_cnn PRIVATE highway_ext::highway_ext)

add_executable(run_quantized run_quantized.cpp)
target_link_libraries(run_quantized PRIVATE highway_ext::highway_ext)
# It names nothing in the library, which only has to register its operators.
target_link_options(run_quantized PRIVATE LINKER:--no-as-needed)

add_executable(classify_digits classify_digits.cpp)
target_link_libraries(classify_digits PRIVATE highway_ext::highway_ext)
