# The same sources are compiled once for each path; paths.c picks among them when the program starts.
set(path_sources combine.c copy.c elementwise.c halves.c lowrank.c select.c statistic.c table.c topk.c training.c
    augment.c codes.c sequence/activation.c sequence/attention.c sequence/layer_norm.c sequence/rotary.c
    sequence/softmax.c lookup.c tiling/broadcast.c tiling/dct.c tiling/fold.c tiling/hadamard.c tiling/positions.c tiling/topk.c
    tiling/dct_tiles.c tiling/fast_dct.c tiling/scatter_mean.c
    blocked.c fused.c orthonormalize.c vision/norm.c vision/pool.c)
set(scalar_sources matmul_scalar.c panel_scalar.c vision/convolve_scalar.c)
set(vector_sources matmul_dense.c matmul_sparse.c matmul_tiles.c panel_project.c panel_reconstruct.c
    vision/convolve_vector.c vision/onednn.c vision/thin.c vision/winograd.c)

# These must round alike on every path, and in a vector as in a loop's tail. Every rank decodes a payload and computes
# the freezing mask for itself, and a weight's position in a shard of Adam's state depends on the number of ranks.
set(exact_sources quantize.c scaled.c sign.c sparse.c freezing.c adam.c)
set_source_files_properties(${exact_sources} PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
list(APPEND path_sources ${exact_sources})

add_library(ddprt_cpu_paths OBJECT paths.c sample.c)
target_link_libraries(ddprt_cpu_paths PRIVATE ddprt_settings)
target_sources(ddprt_runtime PRIVATE $<TARGET_OBJECTS:ddprt_cpu_paths>)

function(add_path name lanes own_sources)
  add_library(ddprt_cpu_${name} OBJECT ${path_sources} ${${own_sources}})
  target_link_libraries(ddprt_cpu_${name} PRIVATE ddprt_settings OpenMP::OpenMP_C)
  target_include_directories(ddprt_cpu_${name} SYSTEM PRIVATE ${DNNL_INCLUDE_DIR})
  target_compile_definitions(ddprt_cpu_${name} PRIVATE DDPRT_PATH=${name} DDPRT_LANES=${lanes})
  target_compile_options(ddprt_cpu_${name} PRIVATE -fno-math-errno -fno-trapping-math ${ARGN})
  target_sources(ddprt_runtime PRIVATE $<TARGET_OBJECTS:ddprt_cpu_${name}>)
endfunction()

add_path(scalar 1 scalar_sources -fno-tree-vectorize -fno-tree-slp-vectorize -ffp-contract=off)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # As wide as AVX-512, so that the specs try that width's loops on any x86 CPU.
  add_path(portable 16 vector_sources)
  # Generic tuning may fuse a product and its sum in one loop and not in the next, so that bits depend on alignment.
  add_path(avx2 8 vector_sources -ffp-contract=fast -mavx2 -mfma -mf16c -mbmi -mtune=haswell)
  add_path(avx512 16 vector_sources -ffp-contract=fast -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c -mbmi
           -mprefer-vector-width=512 -mtune=skylake-avx512)
else()
  add_path(portable 4 vector_sources -ffp-contract=fast)
endif()
