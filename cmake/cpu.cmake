# The CPU backend. src/cpu/kernels is compiled once per instruction set, and src/cpu/isa.c chooses
# among the copies at run time.
include(CheckCSourceCompiles)

file(GLOB cpu_sources CONFIGURE_DEPENDS src/cpu/*.c)
file(GLOB_RECURSE cpu_kernel_sources CONFIGURE_DEPENDS src/cpu/kernels/*.c)

function(epifuse_add_cpu_objects target)
  add_library(${target} OBJECT ${ARGN})
  target_link_libraries(${target} PRIVATE epifuse_internal)
  # Only a multiply-add that the source spells out is fused, so inlining cannot change any bit.
  target_compile_options(${target} PRIVATE -ffp-contract=off -fno-math-errno)
endfunction()

# Further arguments are compiler options. Vectors never cross the library's boundary, so warnings
# about their calling convention do not apply.
function(epifuse_add_cpu_kernels isa)
  epifuse_add_cpu_objects(epifuse_cpu_${isa} ${cpu_kernel_sources})
  target_compile_options(epifuse_cpu_${isa} PRIVATE -Wno-psabi ${ARGN})
endfunction()

epifuse_add_cpu_objects(epifuse_cpu ${cpu_sources})
epifuse_add_cpu_kernels(portable)
set(epifuse_cpu_objects epifuse_cpu epifuse_cpu_portable)

check_c_source_compiles("int main(void) { return !__x86_64__; }" EPIFUSE_X86_64)
if(EPIFUSE_X86_64)
  epifuse_add_cpu_kernels(avx2 -DEF_ISA_AVX2 -mavx2 -mfma -mf16c)
  epifuse_add_cpu_kernels(avx512 -DEF_ISA_AVX512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
  # On x86, GCC interleaves the long chains of a bundle's activations only if it is asked to.
  set(is_avx2 "$<STREQUAL:$<TARGET_PROPERTY:NAME>,epifuse_cpu_avx2>")
  set_property(SOURCE src/cpu/kernels/elementwise/glu.c PROPERTY COMPILE_OPTIONS
               "$<$<AND:${is_avx2},$<C_COMPILER_ID:GNU>>:-fschedule-insns;-fsched-pressure>")
  target_compile_definitions(epifuse_cpu PRIVATE EF_WITH_AVX)
  list(APPEND epifuse_cpu_objects epifuse_cpu_avx2 epifuse_cpu_avx512)
endif()

check_c_source_compiles("int main(void) { return !__AARCH64EL__; }" EPIFUSE_AARCH64)
if(EPIFUSE_AARCH64)
  # GCC's early scheduler lifts all of a step's loads above its multiplies, and so spills the tile.
  epifuse_add_cpu_kernels(neon -DEF_ISA_NEON $<$<C_COMPILER_ID:GNU>:-fno-schedule-insns>)
  target_compile_definitions(epifuse_cpu PRIVATE EF_WITH_NEON)
  list(APPEND epifuse_cpu_objects epifuse_cpu_neon)
endif()
list(APPEND epifuse_objects ${epifuse_cpu_objects})

# For tests: the library with portable vectors of 16 lanes, so that any machine can show that no
# kernel assumes a width. It is defined last, when every backend has added its objects.
function(epifuse_add_portable16)
  epifuse_add_cpu_objects(epifuse_cpu_without_avx ${cpu_sources})
  epifuse_add_cpu_kernels(portable16 -DEF_PORTABLE_16 -O1)
  set(objects ${epifuse_objects} epifuse_cpu_without_avx epifuse_cpu_portable16)
  list(REMOVE_ITEM objects ${epifuse_cpu_objects})
  add_library(epifuse_portable16 SHARED)
  target_include_directories(epifuse_portable16 PUBLIC include)
  target_link_libraries(epifuse_portable16 PRIVATE epifuse_internal ${objects})
endfunction()
if(EPIFUSE_TESTS)
  cmake_language(DEFER CALL epifuse_add_portable16)
endif()
