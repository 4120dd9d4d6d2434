# A transport between ranks that all live on one thread. It sees only the public headers.
add_library(local_transport MODULE local_transport.c)
target_link_libraries(local_transport PRIVATE ddprt_runtime m)
target_compile_options(local_transport PRIVATE -Wall -Wextra $<$<BOOL:${DDPRT_STRICT}>:-Werror>)
set_target_properties(local_transport PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} C_VISIBILITY_PRESET default)
