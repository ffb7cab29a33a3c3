# The shared and the static library, under the names that an installed package also has:
# epifuse::epifuse and epifuse::static.

add_library(epifuse SHARED)
target_link_libraries(epifuse PRIVATE epifuse_internal ${epifuse_objects})
set_target_properties(epifuse PROPERTIES VERSION ${PROJECT_VERSION}
                                         SOVERSION ${PROJECT_VERSION_MAJOR})
add_library(epifuse::epifuse ALIAS epifuse)

# Hidden symbols are still global within an archive, where they could clash with a program's own.
# So the objects are merged into one, in which they can be made local.
list(TRANSFORM epifuse_objects REPLACE ".+" "$<TARGET_OBJECTS:\\0>" OUTPUT_VARIABLE object_files)
set(merged ${PROJECT_BINARY_DIR}/epifuse.o)
add_custom_command(
  OUTPUT ${merged}
  COMMAND ${CMAKE_LINKER} -r -o ${merged} ${object_files}
  COMMAND ${CMAKE_OBJCOPY} --localize-hidden ${merged}
  DEPENDS ${epifuse_objects} ${object_files}
  COMMENT "Merging the objects of the static library"
  COMMAND_EXPAND_LISTS VERBATIM)

add_library(epifuse_static STATIC ${merged})
target_link_libraries(epifuse_static INTERFACE ${epifuse_system_libraries})
set_target_properties(epifuse_static PROPERTIES OUTPUT_NAME epifuse EXPORT_NAME static
                                                LINKER_LANGUAGE C)
add_library(epifuse::static ALIAS epifuse_static)

foreach(library IN ITEMS epifuse epifuse_static)
  target_include_directories(${library} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
  target_compile_features(${library} INTERFACE c_std_11)
endforeach()
