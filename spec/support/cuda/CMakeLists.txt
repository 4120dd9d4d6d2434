# Runs the real CUDA sources on the CPU, for the specs. It needs only GCC, and nothing here is installed.
#
# `cmake --build BUILD --target ddprt_emulated` puts these in BUILD/emulated:
#   libddprt_cuda.so               the CUDA device; name it in DDPRT_CUDA_MODULE
#   libcuda_emulation.so           the runtime and cuBLAS; `int ddprt_emulation_count(const char *name)` counts
#                                  "launches", "mallocs", "host_waits", "gemms", "nccl_calls" and "modules"
#                                  `double ddprt_emulation_followed(int later, int earlier)` numbers the last work of
#                                  one stream that another's next work is ordered after
#   libnccl_emulation.so           NCCL between the processes of one host; name it in DDPRT_NCCL_LIBRARY.
#                                  It tells hosts apart by their names, and counts what nccl/traffic.h lists
#   driver/, nvrtc/                for LD_LIBRARY_PATH: the driver's calls that load a kernel; g++ in place of NVRTC
#   mutants/NAME/libddprt_cuda.so  the device with one line changed; the add_mutant lines list them
#   selftest                       shows that the emulation is strict; spec/cuda_emulation_spec.lua runs it
#
# Switches, read once in each process:
#   DDPRT_EMULATE_ORDER       forward: threads and blocks ascend, and other streams stay behind the one waited for
#                             reverse: they descend, and other streams go first
#                             alternate (the default): now one, now the other, repeatably
#   DDPRT_EMULATE_PARTITIONED if set, the GPUs are instances of one card, as under MIG
#   DDPRT_EMULATE_GPUS        how many there are (8; 0 for none)
#   DDPRT_EMULATE_MEMORY_MB   each one's memory (4096)
#   DDPRT_EMULATE_CAPABILITY  their compute capability (80); bf16 needs 80, and kernels need 75
#   DDPRT_EMULATE_NO_DRIVER   1 for a machine without the driver
enable_language(C CXX)
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  message(FATAL_ERROR "The specs' CUDA emulation needs GCC's instrumentation. Configure with -DCMAKE_CXX_COMPILER=g++.")
endif()
find_package(Threads REQUIRED)

set(output ${PROJECT_BINARY_DIR}/emulated)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${output})
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${output})
set(CMAKE_C_STANDARD 11)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)
include_directories(BEFORE include)
include_directories(${PROJECT_SOURCE_DIR}/kernels ${PROJECT_SOURCE_DIR}/runtime ${PROJECT_SOURCE_DIR}/runtime/include)
add_compile_definitions($<$<COMPILE_LANGUAGE:C>:_GNU_SOURCE>)
# Fibers suit neither the real sanitizers nor shadow stacks, and are too slow unoptimised.
add_compile_options(-O2 -Wall -Wextra -ffp-contract=off -fcf-protection=none
                    $<$<COMPILE_LANGUAGE:CXX>:-fno-sanitize=all> $<$<BOOL:${DDPRT_STRICT}>:-Werror>)

file(GLOB sources CONFIGURE_DEPENDS runtime/*.cpp)
list(FILTER sources EXCLUDE REGEX "/hooks.cpp$")
add_library(cuda_emulation SHARED ${sources})
target_link_libraries(cuda_emulation PUBLIC Threads::Threads PRIVATE ${CMAKE_DL_LIBS})
target_link_options(cuda_emulation PRIVATE LINKER:-z,nodelete) # it leaves a signal handler, and may leave a thread
set_source_files_properties(runtime/cublas.cpp PROPERTIES COMPILE_OPTIONS -O3)
add_library(cuda_emulation_hooks STATIC runtime/hooks.cpp)
target_link_libraries(cuda_emulation_hooks PUBLIC cuda_emulation)

file(GLOB sources CONFIGURE_DEPENDS nccl/*.cpp)
add_library(nccl_emulation SHARED ${sources})
target_link_libraries(nccl_emulation PUBLIC cuda_emulation)
target_link_options(nccl_emulation PRIVATE LINKER:-z,nodelete) # its work may still be queued

# Compiles files as C++ in which every load and store is checked by runtime/hooks.cpp.
set(kernel_options -include cuda_runtime.h -g1 -Wno-unknown-pragmas -fno-strict-aliasing
                   -fsanitize=thread,alignment,bounds --param=tsan-instrument-func-entry-exit=0
                   --param=tsan-distinguish-volatile=1)
function(treat_as_kernels)
  set_source_files_properties(${ARGN} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "-xc++;${kernel_options}")
endfunction()

file(GLOB_RECURSE kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/kernels/cuda/*.cu)
file(GLOB device CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/runtime/cuda/*.c)
treat_as_kernels(${kernels})
add_library(ddprt_cuda_objects OBJECT ${kernels} ${device})
include(${PROJECT_SOURCE_DIR}/runtime/cuda/nvrtc_headers.cmake)
write_nvrtc_headers()
target_include_directories(ddprt_cuda_objects PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

function(add_module target folder)
  add_library(${target} MODULE ${ARGN})
  target_link_libraries(${target} PRIVATE ddprt_runtime cuda_emulation_hooks ${CMAKE_DL_LIBS})
  target_link_options(${target} PRIVATE LINKER:--no-undefined)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ddprt_cuda LIBRARY_OUTPUT_DIRECTORY ${folder}
                                             LINKER_LANGUAGE CXX)
  add_dependencies(ddprt_emulated ${target})
endfunction()

add_custom_target(ddprt_emulated)
add_module(ddprt_cuda_emulated ${output} $<TARGET_OBJECTS:ddprt_cuda_objects>)

function(add_stand_in name library version)
  add_library(${name}_emulation MODULE nvrtc/${name}.cpp)
  target_link_libraries(${name}_emulation PRIVATE cuda_emulation ${CMAKE_DL_LIBS})
  set_target_properties(${name}_emulation PROPERTIES OUTPUT_NAME ${library} SUFFIX .so.${version}
                                                     LIBRARY_OUTPUT_DIRECTORY ${output}/${name})
  add_dependencies(ddprt_emulated ${name}_emulation)
endfunction()

add_stand_in(driver cuda 1)
add_stand_in(nvrtc nvrtc 13)
add_dependencies(nvrtc_emulation cuda_emulation_hooks)
list(JOIN kernel_options " " options)
string(APPEND options " -std=c++17 -O1 -shared -fPIC -ffp-contract=off -fcf-protection=none")
string(APPEND options " -nodefaultlibs") # or the real sanitizers would be linked
target_compile_definitions(nvrtc_emulation PRIVATE
  "EMULATED_COMPILER=\"'${CMAKE_CXX_COMPILER}' -I'${CMAKE_CURRENT_SOURCE_DIR}/include' ${options}\""
  "EMULATED_LIBRARIES=\"'$<TARGET_FILE:cuda_emulation_hooks>' '$<TARGET_FILE:cuda_emulation>' -lstdc++ -lm -lc\"")

function(add_mutant name source pattern replacement)
  get_filename_component(file ${source} NAME)
  get_filename_component(folder ${PROJECT_SOURCE_DIR}/${source} DIRECTORY)
  set(mutated ${CMAKE_CURRENT_BINARY_DIR}/mutants/${name}/${file})
  add_custom_command(OUTPUT ${mutated} DEPENDS ${folder}/${file} mutate.cmake VERBATIM
    COMMAND ${CMAKE_COMMAND} -DSOURCE=${folder}/${file} -DRESULT=${mutated} -DPATTERN=${pattern}
            -DREPLACEMENT=${replacement} -P ${CMAKE_CURRENT_SOURCE_DIR}/mutate.cmake)
  if(file MATCHES "[.]cu$")
    treat_as_kernels(${mutated})
  endif()
  add_module(ddprt_cuda_mutant_${name} ${output}/mutants/${name} ${mutated}
             "$<FILTER:$<TARGET_OBJECTS:ddprt_cuda_objects>,EXCLUDE,/${file}[.]o$>")
  target_include_directories(ddprt_cuda_mutant_${name} PRIVATE ${folder})
  target_compile_options(ddprt_cuda_mutant_${name} PRIVATE -w)
endfunction()

add_mutant(barrier kernels/cuda/backproject.cu "__syncthreads()" "(void)0")
# The arguments stay, as a comma expression whose value is the flags: 0, which is success.
add_mutant(event_wait runtime/cuda/backend.c "cudaStreamWaitEvent(" "(")
add_mutant(early_collective runtime/cuda/comm_stream.c "cudaStreamWaitEvent(queue.stream" "(0")
add_mutant(early_stream runtime/cuda/comm_stream.c "cudaStreamWaitEvent(stream_of(other)" "(0")
add_mutant(atomic kernels/cuda/topk.cu "atomicAdd(&histogram[bin], bins[bin])" "histogram[bin] += bins[bin]")
add_mutant(gemm_sizes kernels/cuda/matmul.cu "n, m, k," "m, n, k,")
# This one is no fault: it makes small inputs take the paths of long sequences.
add_mutant(few_scores kernels/cuda/sequence/attention.cu "1 << 24" "1200")

file(GLOB sources CONFIGURE_DEPENDS selftest/*.cpp)
treat_as_kernels(${sources})
add_executable(cuda_emulation_selftest ${sources})
target_link_libraries(cuda_emulation_selftest PRIVATE cuda_emulation_hooks nccl_emulation)
set_target_properties(cuda_emulation_selftest PROPERTIES OUTPUT_NAME selftest)
add_dependencies(ddprt_emulated cuda_emulation_selftest)
