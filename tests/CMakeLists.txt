# One program holds every test. CTest runs it once for each device, instruction set and path.

file(GLOB test_sources CONFIGURE_DEPENDS *.c cases/*.c operators/*.c support/*.c)
add_library(test_objects OBJECT ${test_sources})
target_include_directories(test_objects PRIVATE . ${PROJECT_SOURCE_DIR}/include)
target_compile_definitions(test_objects PRIVATE _GNU_SOURCE
                           LIBRARY_HAS_CUDA=$<TARGET_EXISTS:epifuse_cuda>)

function(add_test_program name library)
  add_executable(${name})
  target_link_libraries(${name} PRIVATE test_objects ${library} Threads::Threads m ${CMAKE_DL_LIBS})
  # The build folder may be copied to a machine that has a GPU.
  set_target_properties(${name} PROPERTIES BUILD_RPATH_USE_ORIGIN ON)
endfunction()

# Any further arguments are environment variables.
function(add_run name program target)
  add_test(NAME ${name} COMMAND ${program} ${target})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 ENVIRONMENT "${ARGN}")
endfunction()

add_test_program(epifuse_tests epifuse)
foreach(isa IN ITEMS portable avx2 avx512)
  add_run(cpu-${isa} epifuse_tests cpu EPIFUSE_ISA=${isa})
endforeach()
add_run(cpu-general epifuse_tests cpu-general)
add_run(cuda epifuse_tests cuda)
add_run(cuda-general epifuse_tests cuda-general)
add_run(cuda-without-cublaslt epifuse_tests cuda-general EPIFUSE_CUBLASLT=none)

# The portable kernels again at 16 lanes, so that none assumes 8.
add_test_program(epifuse_tests_portable16 epifuse_portable16)
add_run(cpu-portable16 epifuse_tests_portable16 cpu)
