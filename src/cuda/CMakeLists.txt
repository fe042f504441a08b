# One translation unit, since each would parse CUDA's headers again for every architecture.
add_library(gatequant_cuda OBJECT EXCLUDE_FROM_ALL backend.cu)
target_link_libraries(gatequant_cuda PUBLIC gatequant_internal CUDA::cudart_static)
# The first three keep the arithmetic IEEE 754's, whatever flags came before them.
target_compile_options(gatequant_cuda PRIVATE --fmad=false --ftz=false --prec-div=true --threads=0)

if(GATEQUANT_CUDA)
  target_sources(gatequant_core PRIVATE $<TARGET_OBJECTS:gatequant_cuda>)
  target_compile_definitions(gatequant_core PRIVATE GATEQUANT_WITH_CUDA)
  target_link_libraries(gatequant_core PRIVATE CUDA::cudart_static)
endif()
