gatequant_find_gtest()

# The suite that holds a back end against the reference. A program that links it names its targets.
add_library(gatequant_backend_suite OBJECT backend_test.cc tester/case.cc tester/tester.cc)
target_include_directories(gatequant_backend_suite PUBLIC .)
target_link_libraries(gatequant_backend_suite PUBLIC gatequant_core GTest::gtest_main)

add_executable(gatequant_cpu_test cpu_targets.cc)
target_link_libraries(gatequant_cpu_test PRIVATE gatequant_backend_suite)
add_test(NAME cpu COMMAND gatequant_cpu_test)
if(TARGET gatequant_Avx512)
  add_subdirectory(avx512 EXCLUDE_FROM_ALL)
endif()

if(NOT CMAKE_CXX_FLAGS MATCHES sanitize)
  add_test(NAME new_choice COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/new_choice.sh" "${CMAKE_CXX_COMPILER}")
endif()

# tests/install runs the examples. These targets give clang-tidy their flags.
file(GLOB examples "${PROJECT_SOURCE_DIR}/examples/*/main.c" "${PROJECT_SOURCE_DIR}/examples/*/main.cc")
add_library(gatequant_examples OBJECT EXCLUDE_FROM_ALL ${examples})
target_link_libraries(gatequant_examples PRIVATE gatequant::gatequant)

function(gatequant_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "" "SOURCES;LIBRARIES;OPTIONS")
  add_executable(gatequant_${name}_test ${test_SOURCES})
  target_link_libraries(gatequant_${name}_test PRIVATE ${test_LIBRARIES} GTest::gtest_main)
  add_test(NAME ${name} COMMAND gatequant_${name}_test --gtest_brief=1 ${test_OPTIONS})
endfunction()

add_library(gatequant_api_call STATIC api/api_call.cc)
target_include_directories(gatequant_api_call PUBLIC .)
target_link_libraries(gatequant_api_call PUBLIC gatequant_internal)

# These go through the shared libraries, as users do.
gatequant_add_test(api
  SOURCES api/aclnn_test.cc api/cpp_test.cc api/isa_test.cc api/refusal_test.cc api/scheme_test.cc api/tensor_test.cc
  LIBRARIES gatequant_api_call gatequant::gatequant gatequant::aclnn)
gatequant_add_test(context SOURCES api/context_test.cc LIBRARIES gatequant_api_call gatequant::gatequant)
gatequant_add_test(numerics
  SOURCES numerics/activation_test.cc numerics/block_recipe_test.cc numerics/scale_test.cc
  LIBRARIES gatequant_internal)

gatequant_add_test(memory
  SOURCES stress/heap_meter.cc stress/memory_test.cc LIBRARIES gatequant_api_call gatequant::gatequant)
gatequant_add_test(size
  SOURCES stress/heap_meter.cc stress/periodic_call.cc stress/size_test.cc
  LIBRARIES gatequant_api_call gatequant_core
  OPTIONS --gtest_filter=-*/Huge.*)

# Other compilers build this much, so that it is kept up and linted.
add_library(gatequant_fuzz_target OBJECT stress/fuzz.cc)
target_link_libraries(gatequant_fuzz_target PUBLIC gatequant_api_call gatequant_core)
if(GATEQUANT_FUZZ)
  add_executable(gatequant_fuzz)
  target_link_libraries(gatequant_fuzz PRIVATE gatequant_fuzz_target)
  target_link_options(gatequant_fuzz PRIVATE -fsanitize=fuzzer)
endif()
