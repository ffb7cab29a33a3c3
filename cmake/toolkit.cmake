# Finds a CUDA toolkit that works: sets EPIFUSE_NVCC, EPIFUSE_CUDA_INCLUDE and
# EPIFUSE_CUBLASLT_INCLUDE, or else puts the reason in the variable that `why_not` names.
function(epifuse_find_toolkit why_not)
  set(${why_not} "" PARENT_SCOPE)
  if(NOT EPIFUSE_CUDA)
    set(${why_not} "EPIFUSE_CUDA was ${EPIFUSE_CUDA}" PARENT_SCOPE)
    return()
  endif()

  # A compiler that is named is the only one tried.
  if(NOT EPIFUSE_NVCC AND NOT "$ENV{CUDACXX}" STREQUAL "")
    set(EPIFUSE_NVCC $ENV{CUDACXX} CACHE STRING "The CUDA compiler" FORCE)
  endif()
  find_program(EPIFUSE_NVCC nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
  if(NOT EPIFUSE_NVCC)
    set(${why_not} "no nvcc was found in CUDA_HOME, PATH or /usr/local/cuda" PARENT_SCOPE)
    return()
  endif()

  execute_process(COMMAND ${EPIFUSE_NVCC} --version OUTPUT_VARIABLE banner ERROR_QUIET)
  if(NOT banner MATCHES "release ([0-9]+\\.[0-9]+)")
    set(${why_not} "${EPIFUSE_NVCC} did not run, or is not nvcc" PARENT_SCOPE)
    return()
  elseif(CMAKE_MATCH_1 VERSION_LESS 12.5)
    set(${why_not} "${EPIFUSE_NVCC} is release ${CMAKE_MATCH_1}, and 12.5 is needed" PARENT_SCOPE)
    return()
  endif()

  # An empty file goes through every stage, the host's compiler too. Lines that start with #$ are
  # nvcc's settings and commands, and any others are complaints.
  execute_process(COMMAND ${EPIFUSE_NVCC} -v -fatbin -gencode=arch=compute_90a,code=sm_90a
                          -o ${PROJECT_BINARY_DIR}/CMakeFiles/empty.fatbin -x cu /dev/null
                  RESULT_VARIABLE failed OUTPUT_VARIABLE log ERROR_VARIABLE log)
  if(failed)
    string(REGEX REPLACE "(#\\$|# --error)[^\n]*\n" "" complaint "${log}")
    if(complaint MATCHES "(error|fatal) *: *([^\n]+)")
      set(complaint "${CMAKE_MATCH_2}")
    endif()
    string(REGEX MATCH "[^\n]+" complaint "${complaint}")
    set(${why_not} "${EPIFUSE_NVCC} did not work: ${complaint}" PARENT_SCOPE)
    return()
  endif()

  # The headers must be this compiler's own, wherever a link or a wrapper has put the program.
  set(hints)
  if(log MATCHES "#\\$ INCLUDES=\"-I([^\"]+)\"")
    set(hints ${CMAKE_MATCH_1})
  endif()
  find_path(EPIFUSE_CUDA_INCLUDE cudaTypedefs.h HINTS ${hints} ENV CUDA_HOME PATH_SUFFIXES include)
  find_path(EPIFUSE_CUBLASLT_INCLUDE cublasLt.h HINTS ${hints} ENV CUDA_HOME PATH_SUFFIXES include)
  if(NOT EPIFUSE_CUDA_INCLUDE)
    set(${why_not} "${EPIFUSE_NVCC} came without the driver's headers" PARENT_SCOPE)
  elseif(NOT EPIFUSE_CUBLASLT_INCLUDE)
    set(${why_not} "${EPIFUSE_NVCC} came without cuBLAS's headers" PARENT_SCOPE)
  endif()
endfunction()
