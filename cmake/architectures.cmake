# Decides which GPUs the kernels are compiled for, from EPIFUSE_CUDA_ARCHITECTURES, the GPUs that are
# present and what EPIFUSE_NVCC knows. Sets `machine_code` and `ptx` to lists such as 80;90.
function(epifuse_choose_architectures)
  execute_process(COMMAND ${EPIFUSE_NVCC} --list-gpu-code OUTPUT_VARIABLE known)
  string(REGEX MATCHALL "[0-9]+" known "${known}")

  string(REGEX MATCHALL "[^ ,;]+" asked "${EPIFUSE_CUDA_ARCHITECTURES}")
  if(EPIFUSE_CUDA_IMITATE)
    set(asked ${EPIFUSE_CUDA_IMITATE})
  endif()

  set(ptx "")
  if(NOT asked AND driver_gpus)
    set(code ${driver_gpus})
  elseif(NOT asked OR asked STREQUAL "all")
    # Machine code also serves the later GPUs of its major version, except on Jetson modules. Those,
    # and the generations to come, compile the PTX when they load it.
    set(code 80 90 100 120)
    set(ptx 80)
  else()
    list(TRANSFORM asked REPLACE "^sm_|\\.|a$" "" OUTPUT_VARIABLE code)
    foreach(architecture IN LISTS code)
      if(NOT architecture IN_LIST known OR architecture LESS 80)
        list(FILTER known EXCLUDE REGEX "^[5-7].$")
        list(JOIN known " " known)
        message(FATAL_ERROR "epifuse: EPIFUSE_CUDA_ARCHITECTURES names ${architecture}, but with "
                            "${EPIFUSE_NVCC} it must be 'all' or some of: ${known}")
      endif()
    endforeach()
  endif()

  # These run the code of sm_80, for which the kernels' registers were budgeted.
  list(TRANSFORM code REPLACE "^8[69]$" 80)

  # From sm_90 on, a GPU is asked for clusters and early starts, which compute_80 code ignores. The
  # driver takes the newest PTX that fits, so that of compute_80 never comes without compute_90's.
  set(machine_code "")
  foreach(architecture IN LISTS code)
    if(architecture IN_LIST known)
      list(APPEND machine_code ${architecture})
    elseif(architecture LESS 90)
      list(APPEND ptx 80 90)
    endif()
    if(architecture GREATER_EQUAL 90 AND NOT EPIFUSE_CUDA_IMITATE)
      list(APPEND ptx 90)
    endif()
  endforeach()
  foreach(result IN ITEMS machine_code ptx)
    list(REMOVE_DUPLICATES ${result})
    list(SORT ${result} COMPARE NATURAL)
    set(${result} "${${result}}" PARENT_SCOPE)
  endforeach()
endfunction()

# Sets `result` to nvcc's options for the kernels in src/cuda/PATH.cu. It is empty if the backends of
# this build's GPUs launch none of them; see src/cuda/backend.c.
function(epifuse_architecture_options path result)
  if(path MATCHES "/sm90/") # sm_90a code runs on no later GPU, even as PTX
    list(FILTER machine_code INCLUDE REGEX "^90$")
    list(TRANSFORM machine_code REPLACE "90" "-gencode=arch=compute_90a,code=sm_90a")
    set(${result} ${machine_code} PARENT_SCOPE)
    return()
  elseif(path MATCHES "^(attention/sm80/(forward|backward)|gemm/sm80/grouped_ops)$") # Hopper has its own
    list(FILTER machine_code EXCLUDE REGEX "^90$")
  elseif(path MATCHES "^gemm/sm80/")
    list(FILTER machine_code INCLUDE REGEX "^(8|12).$")
    set(ptx "")
  endif()

  # The sources only ask whether they are compiled for sm_90 or later, so nvcc's front end runs at
  # most twice, however long the lists are.
  set(options "")
  foreach(architecture IN LISTS machine_code)
    set(source 90)
    if(architecture LESS 90)
      set(source 80)
    endif()
    if(EPIFUSE_CUDA_IMITATE)
      set(architecture 90)
    endif()
    list(APPEND options -gencode=arch=compute_${source},code=sm_${architecture})
  endforeach()
  foreach(architecture IN LISTS ptx)
    list(APPEND options -gencode=arch=compute_${architecture},code=compute_${architecture})
  endforeach()
  set(${result} ${options} PARENT_SCOPE)
endfunction()
