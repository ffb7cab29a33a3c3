# find_package(epifuse) gives the targets epifuse::epifuse, which is shared, and epifuse::static.
include(CMakeFindDependencyMacro)
find_dependency(Threads)
include(${CMAKE_CURRENT_LIST_DIR}/epifuse-targets.cmake)
