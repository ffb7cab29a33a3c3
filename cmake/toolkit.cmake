# Finds a CUDA toolkit that works, and whose code this machine's driver can run. If none is installed,
# fetches NVIDIA's from PyPI. These functions read what epifuse_probe_driver has set.

# Sets `flaw` to the reason why this compiler will not do. If that is empty, `driver_headers` and
# `cublas_headers` are its folders of headers.
function(epifuse_try_nvcc nvcc)
  set(flaw "" PARENT_SCOPE)
  execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE banner ERROR_QUIET)
  if(NOT banner MATCHES "release (([0-9]+)\\.[0-9]+)")
    set(flaw "${nvcc} did not run, or is not nvcc" PARENT_SCOPE)
    return()
  elseif(CMAKE_MATCH_1 VERSION_LESS 12.5)
    set(flaw "${nvcc} is release ${CMAKE_MATCH_1}, and 12.5 is needed" PARENT_SCOPE)
    return()
  elseif(driver_version AND driver_version VERSION_LESS CMAKE_MATCH_2)
    # Within a major version, any driver runs the machine code of any release.
    set(flaw "${nvcc} is release ${CMAKE_MATCH_1}, too new for a driver of CUDA ${driver_version}"
        PARENT_SCOPE)
    return()
  endif()

  # An empty file goes through every stage, the host's compiler too. Lines that start with #$ are
  # nvcc's settings and commands, and any others are complaints.
  execute_process(COMMAND ${nvcc} -v -fatbin -gencode=arch=compute_90a,code=sm_90a
                          -o ${PROJECT_BINARY_DIR}/CMakeFiles/empty.fatbin -x cu /dev/null
                  RESULT_VARIABLE failed OUTPUT_VARIABLE log ERROR_VARIABLE log)
  if(failed)
    string(REGEX REPLACE "(#\\$|# --error)[^\n]*\n" "" complaint "${log}")
    if(complaint MATCHES "(error|fatal) *: *([^\n]+)")
      set(complaint "${CMAKE_MATCH_2}")
    endif()
    string(REGEX MATCH "[^\n]+" complaint "${complaint}")
    set(flaw "${nvcc} did not work: ${complaint}" PARENT_SCOPE)
    return()
  endif()

  # The headers must be this compiler's own, wherever a link or a wrapper has put the program.
  set(hints)
  if(log MATCHES "#\\$ INCLUDES=\"-I([^\"]+)\"")
    set(hints ${CMAKE_MATCH_1})
  endif()
  find_path(own_driver cudaTypedefs.h HINTS ${hints} ENV CUDA_HOME PATH_SUFFIXES include NO_CACHE)
  find_path(own_cublas cublasLt.h HINTS ${hints} ENV CUDA_HOME PATH_SUFFIXES include NO_CACHE)
  if(NOT own_driver)
    set(flaw "${nvcc} came without the driver's headers" PARENT_SCOPE)
  elseif(NOT own_cublas)
    set(flaw "${nvcc} came without cuBLAS's headers" PARENT_SCOPE)
  endif()
  set(driver_headers ${own_driver} PARENT_SCOPE)
  set(cublas_headers ${own_cublas} PARENT_SCOPE)
endfunction()

# Sets `result` to every installed nvcc, in the order in which to try them.
function(epifuse_list_installed_nvccs result)
  cmake_path(CONVERT "$ENV{PATH}" TO_CMAKE_PATH_LIST folders)
  if(NOT "$ENV{CUDA_HOME}" STREQUAL "")
    list(PREPEND folders $ENV{CUDA_HOME}/bin)
  endif()
  file(GLOB releases /usr/local/cuda-*/bin)
  list(SORT releases COMPARE NATURAL ORDER DESCENDING)

  set(nvccs "")
  set(seen "")
  foreach(folder IN LISTS folders ITEMS /usr/local/cuda/bin ${releases})
    unset(nvcc)
    find_program(nvcc nvcc PATHS ${folder} NO_DEFAULT_PATH NO_CACHE)
    if(NOT nvcc)
      continue()
    endif()
    file(REAL_PATH ${nvcc} program)
    if(NOT program IN_LIST seen)
      list(APPEND nvccs ${nvcc})
      list(APPEND seen ${program})
    endif()
  endforeach()
  set(${result} "${nvccs}" PARENT_SCOPE)
endfunction()

# Installs the dependency group `toolkit` of pyproject.toml. Sets `nvcc`, or else `flaw`. The folder
# serves every build of this user, and outlives them, as they may load its cuBLASLt.
function(epifuse_fetch_toolkit)
  set(nvcc "" PARENT_SCOPE)
  if(driver_version AND driver_version VERSION_LESS 13)
    set(flaw "PyPI has no nvcc that a driver of CUDA ${driver_version} can run" PARENT_SCOPE)
    return()
  endif()

  set(folder $ENV{HOME}/.local/share/epifuse/toolkit)
  if(NOT "$ENV{XDG_DATA_HOME}" STREQUAL "")
    set(folder $ENV{XDG_DATA_HOME}/epifuse/toolkit)
  endif()
  message(STATUS "epifuse: providing NVIDIA's compiler and cuBLAS from PyPI in ${folder}")
  file(LOCK ${folder}.lock GUARD FUNCTION RESULT_VARIABLE failed)
  if(failed)
    set(flaw "${folder} cannot be written; XDG_DATA_HOME chooses another place" PARENT_SCOPE)
    return()
  endif()

  # pip's build isolation would hide the new environment's own packages from it.
  execute_process(COMMAND ${CMAKE_COMMAND} -E env --unset=PYTHONPATH VENV=${folder}
                          PYTHON3=${Python_EXECUTABLE} sh tools/provide toolkit
                  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} OUTPUT_QUIET
                  RESULT_VARIABLE failed ERROR_VARIABLE complaints ECHO_ERROR_VARIABLE)
  file(GLOB fetched ${folder}/lib/python*/site-packages/nvidia/cu13/bin/nvcc)
  if(failed OR NOT fetched)
    string(STRIP "${complaints}" complaints)
    string(REGEX MATCH "[^\n]+$" complaint "${complaints}")
    set(flaw "nvcc could not be installed from PyPI into ${folder}: ${complaint}" PARENT_SCOPE)
  else()
    set(nvcc ${fetched} PARENT_SCOPE)
  endif()
endfunction()

# Sets EPIFUSE_NVCC, EPIFUSE_CUDA_INCLUDE and EPIFUSE_CUBLASLT_INCLUDE, or else puts the reasons in
# the variable that `why_not` names.
function(epifuse_find_toolkit may_fetch why_not)
  set(flaws "")
  if(EPIFUSE_NVCC) # a compiler that is named is the only one tried
    set(candidates ${EPIFUSE_NVCC})
  elseif(NOT "$ENV{CUDACXX}" STREQUAL "")
    set(candidates $ENV{CUDACXX})
  else()
    epifuse_list_installed_nvccs(candidates)
    if(NOT candidates)
      set(flaws "no nvcc was found in CUDA_HOME, PATH or /usr/local/cuda")
    endif()
    if(may_fetch)
      list(APPEND candidates PyPI)
    endif()
  endif()

  foreach(nvcc IN LISTS candidates)
    if(nvcc STREQUAL "PyPI")
      epifuse_fetch_toolkit()
    endif()
    if(nvcc)
      epifuse_try_nvcc(${nvcc})
    endif()
    if(flaw STREQUAL "")
      foreach(other IN LISTS flaws)
        message(STATUS "epifuse: ${other}")
      endforeach()
      set(EPIFUSE_NVCC ${nvcc} CACHE STRING "The CUDA compiler" FORCE)
      set(EPIFUSE_CUDA_INCLUDE ${driver_headers} PARENT_SCOPE)
      set(EPIFUSE_CUBLASLT_INCLUDE ${cublas_headers} PARENT_SCOPE)
      set(${why_not} "" PARENT_SCOPE)
      return()
    endif()
    string(REPLACE ";" "," flaw "${flaw}")
    list(APPEND flaws "${flaw}")
  endforeach()
  list(JOIN flaws ", and " flaws)
  set(${why_not} "${flaws}" PARENT_SCOPE)
endfunction()

# Lets a shared object find the toolkit's cuBLASLt, after any other, if that lies where no loader
# looks. The path is set from the start, as empty entries that held its place would name the current
# directory.
function(epifuse_seek_toolkit_libraries target)
  find_library(cublaslt NAMES libcublasLt.so.13 libcublasLt.so.12 NAMES_PER_DIR NO_DEFAULT_PATH
               PATHS ${EPIFUSE_CUBLASLT_INCLUDE}/.. PATH_SUFFIXES lib64 lib NO_CACHE)
  if(cublaslt AND NOT cublaslt MATCHES "^/usr/(lib|local/cuda/)")
    cmake_path(GET cublaslt PARENT_PATH folder)
    set_property(TARGET ${target} APPEND PROPERTY INSTALL_RPATH ${folder})
    set_property(TARGET ${target} PROPERTY BUILD_WITH_INSTALL_RPATH ON)
  endif()
endfunction()
