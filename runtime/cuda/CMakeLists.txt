# libddprt_cuda.so: the CUDA device, which the runtime loads on demand.
find_package(CUDAToolkit 11.8 REQUIRED)

file(GLOB_RECURSE cuda_kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/kernels/cuda/*.cu)
file(GLOB cuda_device CONFIGURE_DEPENDS *.c)
add_library(ddprt_cuda MODULE ${cuda_kernels} ${cuda_device})
include(nvrtc_headers.cmake)
write_nvrtc_headers()

target_include_directories(ddprt_cuda PRIVATE ${PROJECT_SOURCE_DIR}/kernels ${PROJECT_SOURCE_DIR}/runtime
                                              ${PROJECT_SOURCE_DIR}/runtime/include ${CMAKE_CURRENT_BINARY_DIR})
target_compile_definitions(ddprt_cuda PRIVATE $<$<COMPILE_LANGUAGE:C>:_GNU_SOURCE>)
target_link_libraries(ddprt_cuda PRIVATE ddprt_runtime CUDA::cudart_static ${CMAKE_DL_LIBS})
# A program that hosts the runtime may have another CUDA runtime, and the two must not mix.
target_link_options(ddprt_cuda PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)

# cuBLAS and NVRTC are loaded by name, which searches this run path after LD_LIBRARY_PATH.
set_target_properties(ddprt_cuda PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
  BUILD_RPATH ${CUDAToolkit_LIBRARY_DIR}
  INSTALL_RPATH "$ORIGIN;${CUDAToolkit_LIBRARY_DIR}"
  C_STANDARD 11
  CUDA_STANDARD 17
  CUDA_STANDARD_REQUIRED ON
  CUDA_RUNTIME_LIBRARY Static
  C_VISIBILITY_PRESET hidden
  CUDA_VISIBILITY_PRESET hidden)

# Without contraction, element.h rounds as it does on the CPU. Kernels that want a fused multiply-add call fmaf.
target_compile_options(ddprt_cuda PRIVATE
  $<$<COMPILE_LANGUAGE:C>:-Wall -Wextra>
  $<$<COMPILE_LANGUAGE:CUDA>:--fmad=false -Xcompiler=-Wall,-Wextra -Xptxas=--warn-on-spills>)
if(NOT CMAKE_CUDA_ARCHITECTURES)
  # The kernels use nothing newer than sm_75, so one PTX serves all, and the slower half of nvcc runs only once.
  foreach(code IN ITEMS sm_75 sm_80 sm_90 compute_75)
    target_compile_options(ddprt_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--generate-code=arch=compute_75,code=${code}>)
  endforeach()
endif()
# CUB sets its own launch bounds, and spills a register on some architectures.
set_source_files_properties(${PROJECT_SOURCE_DIR}/kernels/cuda/cub.cu PROPERTIES
                            COMPILE_OPTIONS -Xptxas=--disable-warnings)
if(DDPRT_STRICT)
  target_compile_options(ddprt_cuda PRIVATE
    $<$<COMPILE_LANGUAGE:C>:-Werror>
    $<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings -Xcompiler=-Werror -Xptxas=--warning-as-error>)
endif()

install(TARGETS ddprt_cuda LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
