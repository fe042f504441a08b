# check.sh copies this beside the samples that it takes from the manual.
cmake_minimum_required(VERSION 3.20)
project(gatequant_samples LANGUAGES C CXX)

set(CMAKE_C_STANDARD 99)
set(CMAKE_CXX_STANDARD 20)
find_package(gatequant REQUIRED)
file(GLOB sources *.c *.cc)
foreach(source ${sources})
  get_filename_component(sample "${source}" NAME_WE)
  add_executable(${sample} "${source}")
  target_link_libraries(${sample} PRIVATE gatequant::gatequant gatequant::aclnn)
endforeach()
