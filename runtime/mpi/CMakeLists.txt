# libddprt_mpi.so: the MPI transport and a rank's part in the job, which the runtime loads on demand.
file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(ddprt_mpi MODULE ${sources})
target_link_libraries(ddprt_mpi PRIVATE ddprt_runtime ddprt_settings MPI::MPI_C OpenMP::OpenMP_C Threads::Threads
                                        ${CMAKE_DL_LIBS} m)
# Its threads and its exit handler outlive a dlclose.
target_link_options(ddprt_mpi PRIVATE LINKER:-z,nodelete)
set_target_properties(ddprt_mpi PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} INSTALL_RPATH "$ORIGIN")
install(TARGETS ddprt_mpi LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
