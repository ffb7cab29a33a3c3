set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
add_compile_options(-fno-math-errno) # lets sqrtf be vectorised

add_library(transformer OBJECT transformer.c)
target_include_directories(transformer PUBLIC .)
target_link_libraries(transformer PUBLIC epifuse m)

add_executable(byte_model byte_model.c)
target_link_libraries(byte_model PRIVATE transformer)

add_executable(test_transformer ../tests/examples/test_transformer.c)
target_link_libraries(test_transformer PRIVATE transformer)
add_test(NAME transformer COMMAND test_transformer)

# From 8 bits a byte, the loss must end below 2.5. The byte before alone can only bring it to 3.2.
add_test(NAME byte-model COMMAND byte_model --steps 200 ${PROJECT_SOURCE_DIR}/LICENSE)
set_tests_properties(byte-model PROPERTIES PASS_REGULAR_EXPRESSION "100% +200 +(1\\.|2\\.[0-4])")

find_path(EPIFUSE_CJSON_INCLUDE cJSON.h PATH_SUFFIXES cjson)
find_library(EPIFUSE_CJSON cjson)
if(EPIFUSE_CJSON_INCLUDE AND EPIFUSE_CJSON)
  add_executable(generate generate.c llama.c checkpoint.c device.c)
  target_compile_definitions(generate PRIVATE _GNU_SOURCE)
  target_include_directories(generate SYSTEM PRIVATE ${EPIFUSE_CJSON_INCLUDE})
  target_link_libraries(generate PRIVATE epifuse m ${EPIFUSE_CJSON})
else()
  add_custom_target(generate VERBATIM
    COMMAND ${CMAKE_COMMAND} -E echo "This needs cJSON; on Debian or Ubuntu: apt-get install libcjson-dev"
    COMMAND ${CMAKE_COMMAND} -E false)
endif()

if(TARGET epifuse_cuda)
  # PyPI's runtime has no name without a version.
  find_library(EPIFUSE_CUDART NAMES cudart libcudart.so.13 libcudart.so.12 NAMES_PER_DIR
               HINTS ${EPIFUSE_CUDA_INCLUDE}/.. PATH_SUFFIXES lib64 lib)
endif()
if(TARGET epifuse_cuda AND EPIFUSE_CUDART)
  add_library(cuda_runtime INTERFACE)
  target_compile_definitions(cuda_runtime INTERFACE WITH_CUDA)
  target_include_directories(cuda_runtime SYSTEM INTERFACE ${EPIFUSE_CUDA_INCLUDE})
  target_link_libraries(cuda_runtime INTERFACE ${EPIFUSE_CUDART})
  if(EPIFUSE_CJSON_INCLUDE AND EPIFUSE_CJSON)
    target_link_libraries(generate PRIVATE cuda_runtime)
  endif()

  add_executable(cuda_loss cuda_loss.c)
  target_link_libraries(cuda_loss PRIVATE epifuse m cuda_runtime)
  add_test(NAME cuda-loss COMMAND cuda_loss)
  set_tests_properties(cuda-loss PROPERTIES SKIP_REGULAR_EXPRESSION "^no GPU: ")
endif()
