# gatequant._native: the whole library, its NumPy binding and its torch operators, in one file.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS
  ../common/copy.cc
  ../common/operators.cc
  ../common/run.cc
  ../torch/library.cc
  ../torch/torch_host.cc
  describe.cc
  module.cc
  numpy_host.cc)
target_include_directories(_native PRIVATE ..)
target_compile_definitions(_native PRIVATE GATEQUANT_VERSION="${PROJECT_VERSION}")
target_link_libraries(_native PRIVATE gatequant_core Python::NumPy ${CMAKE_DL_LIBS})
# Keeps gq_* private, so that another copy of the library in the process cannot be mixed with this one.
target_link_options(_native PRIVATE "$<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>")

install(TARGETS _native LIBRARY DESTINATION gatequant COMPONENT python)
