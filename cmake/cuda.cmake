# The CUDA backend: each src/cuda/kernels/NAME.cu becomes a fatbin that is embedded as
# `ef_image_NAME`. The toolkit supplies a compiler and headers; nothing of it is linked.

include(${CMAKE_CURRENT_LIST_DIR}/toolkit.cmake)
epifuse_find_toolkit(why_no_cuda)
if(why_no_cuda)
  if(EPIFUSE_CUDA STREQUAL "REQUIRED")
    message(FATAL_ERROR "epifuse: EPIFUSE_CUDA is REQUIRED, but ${why_no_cuda}")
  endif()
  message(STATUS "epifuse: building for the CPU only, as ${why_no_cuda}")
  # pip shows none of this, so the library repeats the reason to whoever asks it for a GPU.
  string(REGEX REPLACE "[^-A-Za-z0-9 _.,:/=+!']" "" why_no_cuda "${why_no_cuda}")
  set_property(SOURCE src/core/call.c PROPERTY COMPILE_DEFINITIONS "EF_WHY_NO_CUDA=\"${why_no_cuda}\"")
  return()
endif()
message(STATUS "epifuse: building the CUDA backend with ${EPIFUSE_NVCC}")

set(nvcc_flags -fatbin -std=c++17 -Xfatbin=-compress-all -Xptxas=-v
               -I${PROJECT_SOURCE_DIR}/src -I${PROJECT_SOURCE_DIR}/include)
if(EPIFUSE_DEVELOPMENT)
  list(APPEND nvcc_flags -DEF_DEVELOPMENT -lineinfo)
endif()
if(EPIFUSE_WERROR)
  list(APPEND nvcc_flags -Werror=all-warnings)
endif()

file(GLOB cuda_sources CONFIGURE_DEPENDS src/cuda/*.c)
file(GLOB kernel_sources CONFIGURE_DEPENDS src/cuda/kernels/*.cu)
foreach(kernel_source IN LISTS kernel_sources)
  cmake_path(GET kernel_source STEM name)
  if(name MATCHES "^hopper") # sm_90a code runs on no later GPU, even as PTX
    set(architectures -gencode=arch=compute_90a,code=sm_90a)
  else()
    # Later GPUs get the PTX of sm_90, because they too are asked for clusters and early starts.
    set(architectures -gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_90,code=sm_90
                      -gencode=arch=compute_90,code=compute_90)
  endif()

  set(stem ${PROJECT_BINARY_DIR}/kernels/${name})
  set(command ${EPIFUSE_NVCC} ${nvcc_flags} ${architectures} -MD -MF ${stem}.d
              -o ${stem}.fatbin ${kernel_source})
  add_custom_command(
    OUTPUT ${stem}.fatbin
    COMMAND ${CMAKE_COMMAND} "-DNVCC_COMMAND=${command}" -DSTEM=${stem}
            -P ${CMAKE_CURRENT_LIST_DIR}/fatbin.cmake
    DEPENDS ${kernel_source} ${CMAKE_CURRENT_LIST_DIR}/fatbin.cmake
    DEPFILE ${stem}.d
    COMMENT "Building CUDA kernels ${name}.fatbin"
    VERBATIM)

  configure_file(${CMAKE_CURRENT_LIST_DIR}/image.c.in ${stem}.c @ONLY)
  set_source_files_properties(${stem}.c PROPERTIES OBJECT_DEPENDS ${stem}.fatbin)
  list(APPEND cuda_sources ${stem}.c)
endforeach()

add_library(epifuse_cuda OBJECT ${cuda_sources})
target_include_directories(epifuse_cuda SYSTEM PRIVATE ${EPIFUSE_CUDA_INCLUDE}
                                                       ${EPIFUSE_CUBLASLT_INCLUDE})
target_link_libraries(epifuse_cuda PRIVATE epifuse_internal)
target_compile_definitions(epifuse_common PRIVATE EF_WITH_CUDA)
list(APPEND epifuse_objects epifuse_cuda)
