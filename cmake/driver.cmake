# Asks this machine's NVIDIA driver what it can run. Sets `driver_version`, such as 13.0, which is
# empty if there is no driver. `driver_gpus` has the architectures of its GPUs, such as 86;90, and
# `driver_old_gpus` those before sm_80, on which no kernel runs.
function(epifuse_probe_driver)
  set(answer "")
  if(NOT CMAKE_CROSSCOMPILING)
    try_run(EPIFUSE_PROBE_STATUS EPIFUSE_PROBE_COMPILED ${PROJECT_BINARY_DIR}
            ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/probe_driver.c
            COMPILE_DEFINITIONS -D_GNU_SOURCE LINK_LIBRARIES ${CMAKE_DL_LIBS}
            RUN_OUTPUT_VARIABLE answer)
  endif()
  string(REGEX MATCH "^[0-9]+\\.[0-9]+" version "${answer}")
  string(REGEX MATCHALL "sm_([89][0-9]|[0-9][0-9][0-9])" gpus "${answer}")
  list(TRANSFORM gpus REPLACE "sm_" "")
  list(REMOVE_DUPLICATES gpus)
  string(REGEX MATCHALL "sm_[2-7][0-9]( |$)" old_gpus "${answer}")
  set(driver_old_gpus "${old_gpus}" PARENT_SCOPE)
  set(driver_version "${version}" PARENT_SCOPE)
  set(driver_gpus "${gpus}" PARENT_SCOPE)
endfunction()
