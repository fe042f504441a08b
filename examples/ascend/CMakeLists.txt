cmake_minimum_required(VERSION 3.20)
project(gatequant_ascend_example LANGUAGES CXX)

find_package(gatequant 0.2 REQUIRED)
add_executable(example main.cc)
target_compile_features(example PRIVATE cxx_std_17)
target_link_libraries(example PRIVATE gatequant::aclnn)
