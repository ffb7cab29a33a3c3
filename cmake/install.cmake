# What `cmake --install` gives. No file names the prefix, so an installed tree can be moved.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

install(FILES include/epifuse.h TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)
install(TARGETS epifuse epifuse_static EXPORT epifuse INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})

# The interface only grows while the soname stays, so any later version of that soname will do.
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/epifuse)
write_basic_package_version_file(epifuse-config-version.cmake COMPATIBILITY SameMajorVersion)
install(EXPORT epifuse NAMESPACE epifuse:: FILE epifuse-targets.cmake DESTINATION ${package_folder})
install(FILES cmake/epifuse-config.cmake ${PROJECT_BINARY_DIR}/epifuse-config-version.cmake
        DESTINATION ${package_folder})

cmake_path(RELATIVE_PATH CMAKE_INSTALL_FULL_INCLUDEDIR BASE_DIRECTORY ${CMAKE_INSTALL_FULL_LIBDIR}
           OUTPUT_VARIABLE from_libraries_to_header)
configure_file(cmake/epifuse.pc.in epifuse.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/epifuse.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
