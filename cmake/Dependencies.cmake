# Finds each dependency: an installed one, else conda-forge's, else a download pinned by hash.
include(FetchContent)

set(GATEQUANT_DEPS_DIR "${PROJECT_SOURCE_DIR}/.deps" CACHE PATH "Where missing dependencies are put")
option(GATEQUANT_GTEST_FROM_SOURCE "Build GoogleTest even where it is installed" OFF)

# Installs a conda-forge package, without its dependencies, unless `prefix` has it or there is no conda.
function(gatequant_conda_install spec prefix)
  find_program(GATEQUANT_CONDA NAMES micromamba mamba conda)
  if(EXISTS "${prefix}/include" OR NOT GATEQUANT_CONDA)
    return()
  endif()
  message(STATUS "Installing ${spec} from conda-forge into ${prefix}")
  execute_process(
    COMMAND "${GATEQUANT_CONDA}" create --quiet --yes --no-deps --override-channels --channel conda-forge
            --prefix "${prefix}" "${spec}"
    OUTPUT_QUIET)
endfunction()

# Rejects a Highway before 1.2.
function(gatequant_check_highway accepted folder)
  file(STRINGS "${folder}/hwy/base.h" version REGEX "^#define HWY_(MAJOR|MINOR) ")
  string(REGEX MATCHALL "[0-9]+" version "${version}")
  list(JOIN version "." version)
  if(NOT version OR version VERSION_LESS 1.2)
    set(${accepted} FALSE PARENT_SCOPE)
  endif()
endfunction()

# Only Highway's headers are used, so nothing built here needs its library at run time.
function(gatequant_find_highway)
  set(prefix "${GATEQUANT_DEPS_DIR}/highway")
  set(search GATEQUANT_HIGHWAY_INCLUDE hwy/base.h VALIDATOR gatequant_check_highway NO_CMAKE_FIND_ROOT_PATH)
  find_path(${search} PATHS "${prefix}/include")
  if(NOT GATEQUANT_HIGHWAY_INCLUDE)
    gatequant_conda_install(libhwy=1.4.0 "${prefix}")
    find_path(${search} PATHS "${prefix}/include")
  endif()
  if(NOT GATEQUANT_HIGHWAY_INCLUDE)
    FetchContent_Declare(highway
      URL https://github.com/google/highway/archive/refs/tags/1.4.0.tar.gz
      URL_HASH SHA256=e72241ac9524bb653ae52ced768b508045d4438726a303f10181a38f764a453c
      SOURCE_SUBDIR headers-only)
    FetchContent_MakeAvailable(highway)
    find_path(${search} PATHS "${highway_SOURCE_DIR}" REQUIRED)
  endif()
  message(STATUS "Highway: ${GATEQUANT_HIGHWAY_INCLUDE}")
endfunction()

# A macro, so that the imported targets belong to the caller's directory. conda-forge's later builds
# need a newer libstdc++ than GCC 12's.
macro(gatequant_find_gtest)
  if(NOT CMAKE_CROSSCOMPILING AND NOT GATEQUANT_GTEST_FROM_SOURCE)
    find_package(GTest 1.11 CONFIG QUIET GLOBAL PATHS "${GATEQUANT_DEPS_DIR}/gtest")
    if(NOT GTest_FOUND)
      gatequant_conda_install(gtest=1.14.0 "${GATEQUANT_DEPS_DIR}/gtest")
      find_package(GTest 1.11 CONFIG QUIET GLOBAL PATHS "${GATEQUANT_DEPS_DIR}/gtest")
    endif()
  endif()
  if(NOT GTest_FOUND)
    # Debian's package keeps its source, which builds for any processor.
    if(EXISTS /usr/src/googletest AND NOT FETCHCONTENT_SOURCE_DIR_GOOGLETEST)
      set(FETCHCONTENT_SOURCE_DIR_GOOGLETEST /usr/src/googletest)
    endif()
    set(BUILD_GMOCK OFF CACHE BOOL "")
    set(INSTALL_GTEST OFF CACHE BOOL "")
    FetchContent_Declare(googletest
      URL https://github.com/google/googletest/archive/refs/tags/v1.14.0.tar.gz
      URL_HASH SHA256=8ad598c73ad796e0d8280b082cebd82a630d73e73cd3c70057938a6501bba5d7
      SYSTEM)
    FetchContent_MakeAvailable(googletest)
    target_compile_options(gtest PRIVATE -w)
  endif()
endmacro()
