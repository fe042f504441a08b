# The cpu suite with both AVX-512 variants, for a machine that has only AVX2. These objects come before
# gatequant_core on the link line, so they take the place of its own.
add_executable(gatequant_avx512_test ../cpu_targets.cc "${PROJECT_SOURCE_DIR}/src/cpu/isa.cc")
target_compile_options(gatequant_avx512_test PRIVATE "-D__builtin_cpu_supports(feature)=true")
target_link_libraries(gatequant_avx512_test PRIVATE gatequant_backend_suite)

function(gatequant_lower object source)
  add_custom_command(OUTPUT ${object} DEPENDS lower.sh DEPFILE ${object}.d COMMAND_EXPAND_LISTS VERBATIM
    COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/lower.sh" ${object} "${source}" ${ARGN})
  target_sources(gatequant_avx512_test PRIVATE ${object})
endfunction()

gatequant_lower(instructions.o "${CMAKE_CURRENT_SOURCE_DIR}/instructions.cc" -mavx512bw)
foreach(kernels gatequant_Avx512 gatequant_Avx512Vbmi)
  gatequant_lower(${kernels}.o "${PROJECT_SOURCE_DIR}/src/cpu/simd/kernels.cc"
    "-D$<JOIN:$<TARGET_PROPERTY:${kernels},COMPILE_DEFINITIONS>,$<SEMICOLON>-D>"
    "-I$<JOIN:$<TARGET_PROPERTY:${kernels},INCLUDE_DIRECTORIES>,$<SEMICOLON>-I>")
endforeach()

# Never built: it gives clang-tidy the flags.
add_library(gatequant_avx512_instructions OBJECT instructions.cc)
target_compile_options(gatequant_avx512_instructions PRIVATE -mavx512bw)
