cmake_minimum_required(VERSION 3.22)

file(STRINGS include/epifuse.h version_lines REGEX "^#define EF_VERSION_")
string(REGEX MATCHALL "[0-9]+" version_parts "${version_lines}")
list(JOIN version_parts "." version)
project(epifuse VERSION ${version} LANGUAGES C
        DESCRIPTION "Fused transformer kernels, forward and backward, for CPUs and NVIDIA GPUs")
if(NOT CMAKE_SYSTEM_NAME MATCHES "Linux")
  message(FATAL_ERROR "epifuse: only Linux is supported, and this is ${CMAKE_SYSTEM_NAME}")
endif()

# The first two start from the environment variables of the same names.
set(default_cuda ON)
if(NOT "$ENV{EPIFUSE_CUDA}" STREQUAL "")
  set(default_cuda $ENV{EPIFUSE_CUDA})
endif()
set(EPIFUSE_CUDA ${default_cuda} CACHE STRING "Build the CUDA backend: ON, REQUIRED, FETCH or OFF")
set(EPIFUSE_CUDA_ARCHITECTURES "$ENV{EPIFUSE_CUDA_ARCHITECTURES}" CACHE STRING
    "The GPUs to compile for, such as 80,90, or all; by default those present, or else all")
set(EPIFUSE_CUDA_IMITATE "" CACHE STRING
    "For tests: makes a Hopper GPU run the sources and plans of another architecture, such as 86")
option(EPIFUSE_INSTALL "Install the header, the libraries and their packages" ${PROJECT_IS_TOP_LEVEL})
option(EPIFUSE_TESTS "Build the C tests and examples" ${PROJECT_IS_TOP_LEVEL})
option(EPIFUSE_PYTHON "Build the Python extension" OFF)
option(EPIFUSE_WERROR "Treat warnings as errors" OFF)
option(EPIFUSE_DEVELOPMENT "Bound every wait in GPU kernels, and obey the tuning variables" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(PROJECT_IS_TOP_LEVEL)
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
endif()
add_compile_options(-Wall -Wextra -Wpedantic -Wshadow -Wvla -Wstrict-prototypes
                    -Wmissing-prototypes $<$<BOOL:${EPIFUSE_WERROR}>:-Werror>)

# Whatever a distribution or a parent project asks for: the kernels rely on infinities and on the
# order of their sums, and link-time optimisation would undo the merging of the static library.
add_compile_options(-fno-fast-math -fno-lto)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)

find_package(Threads REQUIRED)

# What every object of the library is compiled and linked with.
add_library(epifuse_internal INTERFACE)
target_include_directories(epifuse_internal INTERFACE include src)
target_compile_definitions(epifuse_internal INTERFACE _GNU_SOURCE
                           $<$<BOOL:${EPIFUSE_DEVELOPMENT}>:EF_DEVELOPMENT>)
# The pool's threads outlive every call, so dlclose must not take their code away.
set(epifuse_system_libraries Threads::Threads m ${CMAKE_DL_LIBS} -Wl,-z,nodelete)
target_link_libraries(epifuse_internal INTERFACE ${epifuse_system_libraries})

file(GLOB_RECURSE common_sources CONFIGURE_DEPENDS src/core/*.c src/ops/*.c)
add_library(epifuse_common OBJECT ${common_sources})
target_link_libraries(epifuse_common PRIVATE epifuse_internal)

# Each backend appends its object libraries to this list.
set(epifuse_objects epifuse_common)
include(cmake/cpu.cmake)
include(cmake/cuda.cmake)
# GCC clears small structs with `rep stos`, whose start-up is a tenth of a tiny call.
if(EPIFUSE_X86_64 AND CMAKE_C_COMPILER_ID STREQUAL GNU)
  target_compile_options(epifuse_common PRIVATE -mstringop-strategy=libcall)
endif()
include(cmake/libraries.cmake)

if(EPIFUSE_INSTALL)
  include(cmake/install.cmake)
endif()
if(EPIFUSE_PYTHON)
  add_subdirectory(python)
endif()
foreach(target IN ITEMS epifuse epifuse_native)
  if(TARGET ${target} AND TARGET epifuse_cuda)
    epifuse_seek_toolkit_libraries(${target})
  endif()
endforeach()
if(EPIFUSE_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(examples)
endif()
