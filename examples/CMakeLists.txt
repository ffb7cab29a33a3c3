add_executable(byte_model byte_model.c)
target_link_libraries(byte_model PRIVATE epifuse m)
target_compile_options(byte_model PRIVATE -fno-math-errno) # lets sqrtf be vectorised
set_target_properties(byte_model PROPERTIES BUILD_RPATH_USE_ORIGIN ON)

# From 8 bits a byte, the loss must end below 3.
add_test(NAME byte-model COMMAND byte_model --steps 150 ${PROJECT_SOURCE_DIR}/include/epifuse.h)
set_tests_properties(byte-model PROPERTIES PASS_REGULAR_EXPRESSION "100% +[0-9]+ +[0-2]\\.")
