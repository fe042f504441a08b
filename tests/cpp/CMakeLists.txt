gatequant_find_gtest()

# The suite that holds a back end against the reference. A program that links it names its targets.
add_library(gatequant_backend_suite OBJECT backend_test.cc tester/case.cc tester/tester.cc)
target_include_directories(gatequant_backend_suite PUBLIC .)
target_link_libraries(gatequant_backend_suite PUBLIC gatequant_core GTest::gtest_main)

add_executable(gatequant_cpu_test cpu_targets.cc)
target_link_libraries(gatequant_cpu_test PRIVATE gatequant_backend_suite)
add_test(NAME cpu COMMAND gatequant_cpu_test)

# tests/install runs the examples. These targets give clang-tidy their flags.
file(GLOB examples "${PROJECT_SOURCE_DIR}/examples/*/main.c" "${PROJECT_SOURCE_DIR}/examples/*/main.cc")
add_library(gatequant_examples OBJECT EXCLUDE_FROM_ALL ${examples})
target_link_libraries(gatequant_examples PRIVATE gatequant::gatequant)
