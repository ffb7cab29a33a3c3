# The CPU backend. src/cpu/kernels is compiled in f32 for each instruction set, among which
# src/cpu/isa.c chooses at run time, and once in f64.
include(CheckCSourceCompiles)

file(GLOB cpu_sources CONFIGURE_DEPENDS src/cpu/*.c)
file(GLOB_RECURSE cpu_kernel_sources CONFIGURE_DEPENDS src/cpu/kernels/*.c)

function(epifuse_add_cpu_objects target)
  add_library(${target} OBJECT ${ARGN})
  target_link_libraries(${target} PRIVATE epifuse_internal)
  # Only a multiply-add that the source spells out is fused, so inlining cannot change any bit.
  target_compile_options(${target} PRIVATE -ffp-contract=off -fno-math-errno)
endfunction()

# A copy of the kernels, as the target epifuse_cpu_<isa>. Further arguments are compiler options.
# The copies define the same functions, so each is merged into one object that shows only its table.
function(epifuse_add_cpu_kernels isa)
  set(compiled epifuse_cpu_${isa}_sources)
  if(isa STREQUAL "f64")
    list(FILTER cpu_kernel_sources EXCLUDE REGEX "kernels/(attention/[a-z_]+|gemm/loss_gemm)\\.c$")
  endif()
  epifuse_add_cpu_objects(${compiled} ${cpu_kernel_sources})
  # Vectors never cross the library's boundary, so their calling convention does not matter.
  target_compile_options(${compiled} PRIVATE -Wno-psabi ${ARGN})

  set(merged ${PROJECT_BINARY_DIR}/cpu_${isa}.o)
  add_custom_command(
    OUTPUT ${merged}
    COMMAND ${CMAKE_LINKER} -r -o ${merged} $<TARGET_OBJECTS:${compiled}>
    COMMAND ${CMAKE_OBJCOPY} --wildcard --localize-symbol=!ef_kernels_* --localize-symbol=ef_* ${merged}
    DEPENDS ${compiled} $<TARGET_OBJECTS:${compiled}>
    COMMENT "Merging the ${isa} kernels"
    COMMAND_EXPAND_LISTS VERBATIM)
  add_custom_target(epifuse_cpu_${isa}_merged DEPENDS ${merged})
  add_library(epifuse_cpu_${isa} OBJECT IMPORTED GLOBAL)
  set_property(TARGET epifuse_cpu_${isa} PROPERTY IMPORTED_OBJECTS ${merged})
  add_dependencies(epifuse_cpu_${isa} epifuse_cpu_${isa}_merged)
endfunction()

epifuse_add_cpu_objects(epifuse_cpu ${cpu_sources})
epifuse_add_cpu_kernels(f64 -DEF_REAL_F64 -DEF_COMPACT)
epifuse_add_cpu_kernels(portable)
set(epifuse_cpu_objects epifuse_cpu epifuse_cpu_portable)

check_c_source_compiles("int main(void) { return !__x86_64__; }" EPIFUSE_X86_64)
if(EPIFUSE_X86_64)
  epifuse_add_cpu_kernels(avx2 -DEF_ISA_AVX2 -mavx2 -mfma -mf16c)
  epifuse_add_cpu_kernels(avx512 -DEF_ISA_AVX512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
  # On x86, GCC interleaves the long chains of a bundle's activations only if it is asked to.
  set(is_avx2 "$<STREQUAL:$<TARGET_PROPERTY:NAME>,epifuse_cpu_avx2_sources>")
  set_property(SOURCE src/cpu/kernels/elementwise/glu.c PROPERTY COMPILE_OPTIONS
               "$<$<AND:${is_avx2},$<C_COMPILER_ID:GNU>>:-fschedule-insns;-fsched-pressure>")
  target_compile_definitions(epifuse_cpu PRIVATE EF_WITH_AVX)
  list(APPEND epifuse_cpu_objects epifuse_cpu_avx2 epifuse_cpu_avx512)
endif()

check_c_source_compiles("int main(void) { return !__AARCH64EL__; }" EPIFUSE_AARCH64)
if(EPIFUSE_AARCH64)
  # GCC's early scheduler lifts all of an iteration's loads above its multiplies, and so spills the tile.
  epifuse_add_cpu_kernels(neon -DEF_ISA_NEON $<$<C_COMPILER_ID:GNU>:-fno-schedule-insns>)
  target_compile_definitions(epifuse_cpu PRIVATE EF_WITH_NEON)
  list(APPEND epifuse_cpu_objects epifuse_cpu_neon)
endif()
list(APPEND epifuse_objects ${epifuse_cpu_objects} epifuse_cpu_f64)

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
