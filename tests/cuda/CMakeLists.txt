# Built by the target gatequant_cuda_tests and run by `ctest -C cuda -R cuda`, so that they can share the
# CPU tests' build without slowing it.

add_library(gatequant_cuda_suite OBJECT EXCLUDE_FROM_ALL cuda_test.cc)
target_link_libraries(gatequant_cuda_suite PUBLIC gatequant_backend_suite)

# The kernels' source on the CPU. Its objects come before the library's, so they take the real ones' place.
add_executable(gatequant_cuda_emulated_test EXCLUDE_FROM_ALL
  emulated_backend.cc emulated_targets.cc emulator/emulator.cc emulator_test.cc)
target_include_directories(gatequant_cuda_emulated_test BEFORE PRIVATE emulator)
target_include_directories(gatequant_cuda_emulated_test SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
target_compile_options(gatequant_cuda_emulated_test PRIVATE -O1 -Wno-unknown-pragmas -fno-strict-aliasing)
target_link_libraries(gatequant_cuda_emulated_test PRIVATE gatequant_cuda_suite gatequant_backend_suite)
foreach(shard 0 1)
  add_test(NAME cuda_emulated_${shard} CONFIGURATIONS cuda COMMAND gatequant_cuda_emulated_test --gtest_brief=1)
  set_tests_properties(cuda_emulated_${shard} PROPERTIES
    ENVIRONMENT "GTEST_TOTAL_SHARDS=2;GTEST_SHARD_INDEX=${shard}")
endforeach()

# The compiled kernels. Where the library has no CUDA, this program's own choice of back ends has.
add_executable(gatequant_cuda_gpu_test EXCLUDE_FROM_ALL gpu_test.cu "${PROJECT_SOURCE_DIR}/src/ops/backends.cc")
target_compile_definitions(gatequant_cuda_gpu_test PRIVATE GATEQUANT_WITH_CUDA)
target_link_libraries(gatequant_cuda_gpu_test PRIVATE gatequant_cuda gatequant_cuda_suite gatequant_backend_suite)
add_test(NAME cuda_missing_device CONFIGURATIONS cuda COMMAND gatequant_cuda_gpu_test --gtest_filter=AnyMachine.*)
add_test(NAME cuda_gpu CONFIGURATIONS cuda COMMAND gatequant_cuda_gpu_test --gtest_brief=1)
set_tests_properties(cuda_gpu PROPERTIES SKIP_RETURN_CODE 77)

add_custom_target(gatequant_cuda_tests DEPENDS gatequant_cuda_emulated_test gatequant_cuda_gpu_test)

# What check_gpu.sh needs on a machine with no network.
FetchContent_GetProperties(googletest)
if(googletest_SOURCE_DIR)
  add_custom_target(gatequant_offline_dependencies
    COMMAND "${CMAKE_COMMAND}" -E copy_directory "${GATEQUANT_HIGHWAY_INCLUDE}/hwy" "${GATEQUANT_DEPS_DIR}/offline/hwy"
    COMMAND "${CMAKE_COMMAND}" -E copy_directory "${googletest_SOURCE_DIR}" "${GATEQUANT_DEPS_DIR}/offline/googletest")
endif()
