# Runs NVCC_COMMAND, which writes STEM.fatbin, and keeps ptxas's report (registers, spills, shared
# memory) in STEM.txt. ptxas only leaves a note, numbered C75xx, when it ignores setmaxnreg or
# serialises wgmma. Such a kernel hangs or crawls, so the note fails the build. With WERROR, so does
# any warning.

execute_process(COMMAND ${NVCC_COMMAND} RESULT_VARIABLE failed
                OUTPUT_VARIABLE report ERROR_VARIABLE report)
file(WRITE ${STEM}.txt "${report}")

string(REGEX MATCHALL "[^\n]*(\\(C75[0-9][0-9]\\)|Potential Performance Loss)[^\n]*\n" notes
       "${report}")
string(REGEX REPLACE "(ptxas info| +[0-9]+ bytes stack frame)[^\n]*\n" "" complaints "${report}")
# A multiprocessor of sm_87 or sm_120 holds fewer threads than some kernels have room for.
string(REGEX REPLACE "[^\n]*\\.minnctapersm will be ignored\n" "" complaints "${complaints}")
string(JOIN "" complaints "${complaints}" ${notes})
if(NOT complaints STREQUAL "")
  message(NOTICE "${complaints}")
endif()
if(failed OR NOT notes STREQUAL "" OR (WERROR AND complaints MATCHES "warning"))
  file(REMOVE ${STEM}.fatbin)
  message(FATAL_ERROR "The kernels did not build cleanly; the whole report is in ${STEM}.txt")
endif()
