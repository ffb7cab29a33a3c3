# The benchmark loads this from beside the Python package. It has a copy of the library to itself,
# so its first CUDA call is a cold one whatever ran before.
add_library(epifuse_call_loop MODULE call_loop.c)
target_link_libraries(epifuse_call_loop PRIVATE epifuse_internal ${epifuse_objects})
target_link_options(epifuse_call_loop PRIVATE LINKER:-Bsymbolic)
set_target_properties(epifuse_call_loop PROPERTIES PREFIX ""
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/python)
