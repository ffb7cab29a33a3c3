# Asks this machine's NVIDIA driver what it can run. Sets `driver_version`, such as 13.0, which is
# empty if there is no driver, and `driver_gpus`, the architectures of its GPUs, such as 86;90.
# GPUs before sm_80 are left out, as no kernel runs on them.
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
  set(driver_version "${version}" PARENT_SCOPE)
  set(driver_gpus "${gpus}" PARENT_SCOPE)
endfunction()
