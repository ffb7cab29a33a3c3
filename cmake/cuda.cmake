# The CUDA backend: each src/cuda/kernels/NAME.cu becomes a fatbin that is embedded as
# `ef_image_NAME`. The toolkit supplies a compiler and headers; nothing of it is linked.

find_program(EPIFUSE_NVCC nvcc PATHS $ENV{CUDA_HOME}/bin /usr/local/cuda/bin)
if(NOT EPIFUSE_NVCC)
  message(STATUS "epifuse: no nvcc found, so building for the CPU only")
  return()
endif()

execute_process(COMMAND ${EPIFUSE_NVCC} --version OUTPUT_VARIABLE nvcc_banner)
string(REGEX MATCH "release ([0-9]+\\.[0-9]+)" nvcc_release "${nvcc_banner}")
set(nvcc_version "${CMAKE_MATCH_1}")
if(NOT nvcc_version VERSION_GREATER_EQUAL 12.5)
  message(STATUS "epifuse: ${EPIFUSE_NVCC} is older than 12.5, so building for the CPU only")
  return()
endif()

execute_process(COMMAND ${EPIFUSE_NVCC} -x cu -E /dev/null
                RESULT_VARIABLE nvcc_failed OUTPUT_QUIET ERROR_VARIABLE nvcc_complaint)
if(nvcc_failed)
  message(STATUS "epifuse: nvcc does not work, so building for the CPU only:\n${nvcc_complaint}")
  return()
endif()

file(REAL_PATH ${EPIFUSE_NVCC} nvcc_path)
cmake_path(GET nvcc_path PARENT_PATH nvcc_directory)
set(header_hints ${nvcc_directory}/../include
                 ${nvcc_directory}/../targets/${CMAKE_SYSTEM_PROCESSOR}-linux/include
                 $ENV{CUDA_HOME}/include)
find_path(EPIFUSE_CUDA_INCLUDE cudaTypedefs.h HINTS ${header_hints})
find_path(EPIFUSE_CUBLASLT_INCLUDE cublasLt.h HINTS ${header_hints})
if(NOT EPIFUSE_CUDA_INCLUDE OR NOT EPIFUSE_CUBLASLT_INCLUDE)
  message(STATUS "epifuse: nvcc came without cuda.h or cublasLt.h, so building for the CPU only")
  return()
endif()
message(STATUS "epifuse: building the CUDA backend with nvcc ${nvcc_version}")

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
