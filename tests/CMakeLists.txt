# One program holds every test. CTest runs it once for each device, instruction set and path.

file(GLOB test_sources CONFIGURE_DEPENDS *.c operators/*.c operators/*/*.c fuzz/*.c support/*.c)
list(FILTER test_sources EXCLUDE REGEX "/main\\.c$")
add_library(test_objects OBJECT ${test_sources})
target_include_directories(test_objects PUBLIC . ${PROJECT_SOURCE_DIR}/include)
target_compile_definitions(test_objects PUBLIC _GNU_SOURCE
                           LIBRARY_HAS_CUDA=$<TARGET_EXISTS:epifuse_cuda>)
if(EPIFUSE_CUDA_IMITATE)
  set_property(SOURCE support/target.c
               PROPERTY COMPILE_DEFINITIONS IMITATED_CAPABILITY=${EPIFUSE_CUDA_IMITATE})
endif()

# Each file or folder of operators/ is a family; see support/family.h.
file(GLOB families CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/operators operators/*)
list(FILTER families INCLUDE REGEX "^[a-z0-9_]+(\\.c)?$")
list(TRANSFORM families REPLACE "^([^.]+).*" "FAMILY(\\1)")
list(JOIN families "" families)
set_property(SOURCE support/family.c PROPERTY COMPILE_DEFINITIONS "FAMILIES=${families}")

# Any further arguments are sources, one of which has the entry point.
function(add_test_program name library)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE test_objects ${library} Threads::Threads m ${CMAKE_DL_LIBS})
  # The build folder may be copied to a machine that has a GPU.
  set_target_properties(${name} PROPERTIES BUILD_RPATH_USE_ORIGIN ON)
endfunction()

# Any further arguments are environment variables.
function(add_run name program target)
  add_test(NAME ${name} COMMAND ${program} ${target})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 ENVIRONMENT "${ARGN}")
endfunction()

add_test_program(epifuse_tests epifuse main.c)
foreach(isa IN ITEMS portable avx2 avx512)
  add_run(cpu-${isa} epifuse_tests cpu EPIFUSE_ISA=${isa})
endforeach()
add_run(cpu-general epifuse_tests cpu-general)
add_run(cuda epifuse_tests cuda)
add_run(cuda-general epifuse_tests cuda-general)
add_run(cuda-without-cublaslt epifuse_tests cuda-general EPIFUSE_CUBLASLT=none)

# The portable kernels again at 16 lanes, so that none assumes 8. AVX-512 has as many, so a sample
# is enough where that has run.
add_test_program(epifuse_tests_portable16 epifuse_portable16 main.c)
file(STRINGS /proc/cpuinfo has_avx512 REGEX " avx512f " LIMIT_COUNT 1)
if(has_avx512)
  add_run(cpu-portable16 epifuse_tests_portable16 "cpu;--quick")
else()
  add_run(cpu-portable16 epifuse_tests_portable16 cpu)
endif()

# The library again, with its requests to the system and to the driver passing through faults/.
add_library(epifuse_faulty SHARED faults/system.c)
target_link_libraries(epifuse_faulty PRIVATE epifuse_internal ${epifuse_objects})
set(wrapped malloc free fopen pthread_create pthread_atfork sched_getaffinity)
if(TARGET epifuse_cuda)
  target_sources(epifuse_faulty PRIVATE faults/gpu.c faults/cublas.c)
  target_include_directories(epifuse_faulty SYSTEM PRIVATE ${EPIFUSE_CUDA_INCLUDE}
                                                           ${EPIFUSE_CUBLASLT_INCLUDE})
  list(APPEND wrapped dlopen dlsym ef_built_architectures)
endif()
list(TRANSFORM wrapped PREPEND LINKER:--wrap=)
target_link_options(epifuse_faulty PRIVATE ${wrapped})
add_test_program(epifuse_fault_tests epifuse_faulty faults/main.c)
add_run(faults epifuse_fault_tests cpu)

# The plans of that copy for stand-in GPUs must reach every kernel that ptxas has reported.
if(TARGET epifuse_cuda AND 90 IN_LIST machine_code)
  set(all_reports ${CMAKE_CURRENT_BINARY_DIR}/kernel_reports.txt)
  list(TRANSFORM epifuse_fatbins REPLACE "fatbin$" "txt" OUTPUT_VARIABLE reports)
  add_test_program(epifuse_reach_tests epifuse_faulty reach/main.c)
  list(JOIN machine_code "," built)
  target_compile_definitions(epifuse_reach_tests PRIVATE KERNEL_REPORTS="${all_reports}"
                                                         MACHINE_CODE=${built})
  add_custom_command(TARGET epifuse_reach_tests POST_BUILD
                     COMMAND ${CMAKE_COMMAND} -E cat ${reports} > ${all_reports} VERBATIM)
  add_run(reach epifuse_reach_tests cuda)
endif()

# Coverage guides the fuzzer through checks and plans. In the backend it would only cost time.
option(EPIFUSE_FUZZER "Build the libFuzzer target, which needs clang" OFF)
if(EPIFUSE_FUZZER)
  target_compile_options(epifuse_common PRIVATE -fsanitize=fuzzer-no-link)
  add_test_program(epifuse_fuzzer epifuse fuzz/main.c)
  target_link_options(epifuse_fuzzer PRIVATE -fsanitize=fuzzer)
endif()
