# The same sources are compiled once for each path; paths.c picks among them when the program starts.
set(path_sources combine.c copy.c elementwise.c lowrank.c matmul.c select.c statistic.c table.c topk.c training.c)

add_library(ddprt_cpu_paths OBJECT paths.c sample.c)
target_link_libraries(ddprt_cpu_paths PRIVATE ddprt_settings)
target_sources(ddprt_runtime PRIVATE $<TARGET_OBJECTS:ddprt_cpu_paths>)

function(add_path name lanes panel_source)
  add_library(ddprt_cpu_${name} OBJECT ${path_sources} ${panel_source})
  target_link_libraries(ddprt_cpu_${name} PRIVATE ddprt_settings OpenMP::OpenMP_C)
  target_include_directories(ddprt_cpu_${name} SYSTEM PRIVATE ${DNNL_INCLUDE_DIR})
  target_compile_definitions(ddprt_cpu_${name} PRIVATE DDPRT_PATH=${name} DDPRT_LANES=${lanes})
  target_compile_options(ddprt_cpu_${name} PRIVATE -fno-math-errno -fno-trapping-math ${ARGN})
  target_sources(ddprt_runtime PRIVATE $<TARGET_OBJECTS:ddprt_cpu_${name}>)
endfunction()

add_path(scalar 1 panel_scalar.c -fno-tree-vectorize -fno-tree-slp-vectorize -ffp-contract=off)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # As wide as AVX-512, so that the specs try that width's loops on any x86 CPU.
  add_path(portable 16 panel_vector.c)
  add_path(avx2 8 panel_vector.c -ffp-contract=fast -mavx2 -mfma -mf16c -mtune=haswell)
  add_path(avx512 16 panel_vector.c -ffp-contract=fast -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c
           -mprefer-vector-width=512)
else()
  add_path(portable 4 panel_vector.c -ffp-contract=fast)
endif()
