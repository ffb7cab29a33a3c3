# A project that uses epifuse: an installed one, or with -DSOURCE=FOLDER its source.
cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES C)

if(SOURCE)
  add_subdirectory(${SOURCE} ${SOURCE}/build)
else()
  find_package(epifuse 0.1 REQUIRED)
endif()

foreach(library IN ITEMS epifuse static)
  add_executable(with_${library} main.c)
  target_link_libraries(with_${library} PRIVATE epifuse::${library})
endforeach()
