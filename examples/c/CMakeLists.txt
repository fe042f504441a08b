cmake_minimum_required(VERSION 3.20)
project(gatequant_c_example LANGUAGES C)

find_package(gatequant 0.2 REQUIRED)
add_executable(example main.c)
target_link_libraries(example PRIVATE gatequant::gatequant)
