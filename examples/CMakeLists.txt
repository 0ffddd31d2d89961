cmake_minimum_required(VERSION 3.13)
project(batches CXX)

find_package(pinpool REQUIRED)
add_executable(batches batches.cpp)
target_compile_features(batches PRIVATE cxx_std_17)
target_link_libraries(batches PRIVATE pinpool::pinpool)
