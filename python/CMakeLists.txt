# Leaves a self-contained package in <build>/python/epifuse, and installs the same files in a wheel.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

set(package ${CMAKE_CURRENT_BINARY_DIR}/epifuse)
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/native/exports.map)

# The library is linked in and hidden, so it cannot clash with another copy in the process.
file(GLOB native_sources CONFIGURE_DEPENDS native/*.c)
add_library(epifuse_native MODULE ${native_sources})
target_compile_definitions(epifuse_native PRIVATE Py_LIMITED_API=0x030A0000)
target_link_libraries(epifuse_native PRIVATE Python::Module epifuse_internal ${epifuse_objects})
target_link_options(epifuse_native PRIVATE LINKER:--version-script=${exports})
set_target_properties(epifuse_native PROPERTIES OUTPUT_NAME _native PREFIX "" SUFFIX .abi3.so
                      LIBRARY_OUTPUT_DIRECTORY ${package} LINK_DEPENDS ${exports})
# PyPI's cuBLASLt, which PyTorch brings, lies beside an installed package where no loader looks.
# It is set from the start, as the empty entries that hold its place name the current directory.
set_target_properties(epifuse_native PROPERTIES BUILD_WITH_INSTALL_RPATH ON
                      INSTALL_RPATH "$ORIGIN/../nvidia/cu13/lib;$ORIGIN/../nvidia/cublas/lib")
install(TARGETS epifuse_native LIBRARY DESTINATION epifuse COMPONENT python EXCLUDE_FROM_ALL)

# _structs.py reads the argument structs from the header.
configure_file(../include/epifuse.h ${package}/epifuse.h COPYONLY)
install(FILES ../include/epifuse.h DESTINATION epifuse COMPONENT python EXCLUDE_FROM_ALL)

file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/epifuse
     epifuse/*.py epifuse/*.pyi epifuse/py.typed)
set(copies)
foreach(module IN LISTS modules)
  set(source ${CMAKE_CURRENT_SOURCE_DIR}/epifuse/${module})
  add_custom_command(OUTPUT ${package}/${module} DEPENDS ${source} VERBATIM
                     COMMAND ${CMAKE_COMMAND} -E copy ${source} ${package}/${module})
  list(APPEND copies ${package}/${module})
endforeach()
add_custom_target(epifuse_python ALL DEPENDS epifuse_native ${copies})

if(NOT SKBUILD)
  add_subdirectory(../bench bench)
endif()
