# The CUDA backend: each src/cuda/FOLDER/NAME.cu becomes a fatbin that is embedded as
# `ef_image_FOLDER_NAME`. The toolkit supplies a compiler and headers; nothing of it is linked.

include(${CMAKE_CURRENT_LIST_DIR}/architectures.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/driver.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/toolkit.cmake)

string(TOUPPER "${EPIFUSE_CUDA}" cuda_mode)
set(why_no_cuda "EPIFUSE_CUDA was ${EPIFUSE_CUDA}")
if(cuda_mode)
  epifuse_probe_driver()
  # A driver with no GPU at all is that of a cluster's login node, whose builds run elsewhere.
  set(may_fetch OFF)
  if(cuda_mode STREQUAL "FETCH" OR driver_gpus OR (driver_version AND NOT driver_old_gpus))
    set(may_fetch ON)
  endif()
  epifuse_find_toolkit(${may_fetch} why_no_cuda)
endif()

if(why_no_cuda AND cuda_mode AND (driver_gpus OR cuda_mode MATCHES "^(REQUIRED|FETCH)$"))
  set(remedy "")
  if(driver_version AND driver_version VERSION_LESS 12)
    set(remedy "Update the NVIDIA driver to 580 or later.\n")
  elseif(driver_version AND driver_version VERSION_LESS 13)
    string(CONCAT remedy "Update the NVIDIA driver to 580 or later, or install a CUDA toolkit from "
           "12.5 to 12.9, for example with\n"
           "  conda install -c conda-forge cuda-nvcc libcublas-dev cuda-version=12.8\n")
  endif()
  message(FATAL_ERROR "epifuse: the GPU kernels cannot be built, as ${why_no_cuda}.\n${remedy}"
                      "To build for the CPU only, set EPIFUSE_CUDA=OFF.")
elseif(why_no_cuda)
  message(STATUS "epifuse: building for the CPU only, as ${why_no_cuda}")
  # pip shows none of this, so the library repeats the reason to whoever asks it for a GPU.
  string(REGEX REPLACE "[^-A-Za-z0-9 _.,:/=+!']" "" why_no_cuda "${why_no_cuda}")
  set_property(SOURCE src/core/call.c PROPERTY COMPILE_DEFINITIONS "EF_WHY_NO_CUDA=\"${why_no_cuda}\"")
  return()
endif()

epifuse_choose_architectures()
list(TRANSFORM machine_code PREPEND sm_ OUTPUT_VARIABLE machine_code_names)
list(TRANSFORM ptx PREPEND compute_ OUTPUT_VARIABLE ptx_names)
string(JOIN " " architecture_names ${machine_code_names} ${ptx_names})
message(STATUS "epifuse: building the CUDA backend for ${architecture_names} with ${EPIFUSE_NVCC}")

set(nvcc_flags -fatbin -std=c++17 -Xfatbin=-compress-all -Xptxas=-v
               -I${PROJECT_SOURCE_DIR}/src -I${PROJECT_SOURCE_DIR}/include)
if(EPIFUSE_DEVELOPMENT)
  list(APPEND nvcc_flags -DEF_DEVELOPMENT -lineinfo)
endif()

file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS src/cuda/*.c)
file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS src/cuda/*.cu)
foreach(kernel_source IN LISTS kernel_sources)
  string(REGEX REPLACE ".*/src/cuda/(.*)\\.cu$" "\\1" path ${kernel_source})
  string(REPLACE / _ name ${path})
  set(stem ${PROJECT_BINARY_DIR}/kernels/${name})
  list(APPEND cuda_sources ${stem}.c)
  epifuse_architecture_options(${path} architectures)
  if(NOT architectures)
    configure_file(${CMAKE_CURRENT_LIST_DIR}/no_image.c.in ${stem}.c @ONLY)
    continue()
  endif()

  set(command ${EPIFUSE_NVCC} ${nvcc_flags} ${architectures} -MD -MF ${stem}.d
              -o ${stem}.fatbin ${kernel_source})
  add_custom_command(
    OUTPUT ${stem}.fatbin
    COMMAND ${CMAKE_COMMAND} "-DNVCC_COMMAND=${command}" -DSTEM=${stem}
            -DWERROR=${EPIFUSE_WERROR} -P ${CMAKE_CURRENT_LIST_DIR}/fatbin.cmake
    DEPENDS ${kernel_source} ${CMAKE_CURRENT_LIST_DIR}/fatbin.cmake
    DEPFILE ${stem}.d
    COMMENT "Building CUDA kernels ${name}.fatbin"
    VERBATIM)

  configure_file(${CMAKE_CURRENT_LIST_DIR}/image.c.in ${stem}.c @ONLY)
  set_source_files_properties(${stem}.c PROPERTIES OBJECT_DEPENDS ${stem}.fatbin)
  list(APPEND epifuse_fatbins ${stem}.fatbin)
endforeach()

add_library(epifuse_cuda OBJECT ${cuda_sources})
target_include_directories(epifuse_cuda SYSTEM PRIVATE ${EPIFUSE_CUDA_INCLUDE}
                                                       ${EPIFUSE_CUBLASLT_INCLUDE})
target_link_libraries(epifuse_cuda PRIVATE epifuse_internal)
target_compile_definitions(epifuse_common PRIVATE EF_WITH_CUDA)

# What the library holds, so that it can refuse a GPU that would load none of it. 0 is an empty list.
foreach(kind IN ITEMS machine_code ptx)
  list(JOIN ${kind} "," ${kind}_numbers)
  if(NOT ${kind})
    set(${kind}_numbers 0)
  endif()
endforeach()
target_compile_definitions(epifuse_cuda PUBLIC "EF_CUDA_ARCHITECTURES=\"${architecture_names}\""
                           EF_CUDA_MACHINE_CODE=${machine_code_numbers} EF_CUDA_PTX=${ptx_numbers})
if(90 IN_LIST machine_code)
  target_compile_definitions(epifuse_cuda PUBLIC EF_WITH_HOPPER)
endif()
if(EPIFUSE_CUDA_IMITATE)
  set_property(SOURCE src/cuda/runtime/architectures.c
               PROPERTY COMPILE_DEFINITIONS EF_CUDA_IMITATED=${EPIFUSE_CUDA_IMITATE})
endif()
list(APPEND epifuse_objects epifuse_cuda)
