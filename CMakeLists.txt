cmake_minimum_required(VERSION 3.18)
project(ddprt VERSION 0.1.0 LANGUAGES C DESCRIPTION "Data-parallel training with communication hooks in Lua")

option(DDPRT_CUDA "Build the CUDA module if there is a CUDA compiler" ON)
option(DDPRT_TESTS "Build what the specs need" OFF)
option(DDPRT_STRICT "Fail on warnings, and on register spills in CUDA kernels" OFF)
set(DDPRT_SANITIZE "" CACHE STRING "address (with undefined behaviour) or thread: see tools/sanitize")

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Release, Debug or RelWithDebInfo" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include(GNUInstallDirs)
set(DDPRT_LUA_FOLDER lua/5.1) # under share/, where LuaJIT looks
set(CMAKE_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS
    OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)

find_package(MPI COMPONENTS C)
find_package(OpenMP COMPONENTS C)
find_package(Threads REQUIRED)
find_package(ZLIB)
find_package(PkgConfig)
if(PKG_CONFIG_FOUND)
  pkg_check_modules(LuaJIT IMPORTED_TARGET luajit)
endif()
# Debian's oneDNN package file asks for OpenCL, which ddprt does not need.
find_path(DNNL_INCLUDE_DIR dnnl.h)
find_library(DNNL_LIBRARY dnnl)
find_library(XXHASH_LIBRARY xxhash)
foreach(need IN ITEMS MPI_C_FOUND:libopenmpi-dev OpenMP_C_FOUND:gcc ZLIB_FOUND:zlib1g-dev PKG_CONFIG_FOUND:pkg-config
                      LuaJIT_FOUND:libluajit-5.1-dev DNNL_INCLUDE_DIR:libdnnl-dev DNNL_LIBRARY:libdnnl-dev
                      XXHASH_LIBRARY:libxxhash-dev)
  string(REPLACE ":" ";" need ${need})
  list(GET need 0 found)
  list(GET need 1 package)
  if(NOT ${found})
    message(FATAL_ERROR "ddprt needs the package ${package}. tools/quickstart installs all that is missing.")
  endif()
endforeach()

# A cluster's own libraries are seldom where the loader looks.
set(elsewhere ${MPI_C_LIBRARIES} ${DNNL_LIBRARY} ${XXHASH_LIBRARY} ${LuaJIT_LINK_LIBRARIES})
list(FILTER elsewhere EXCLUDE REGEX "^(/usr)?/lib")
if(elsewhere AND NOT DEFINED CMAKE_INSTALL_RPATH_USE_LINK_PATH)
  set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
endif()

add_library(ddprt_settings INTERFACE)
target_include_directories(ddprt_settings INTERFACE kernels runtime runtime/include)
target_compile_definitions(ddprt_settings INTERFACE _GNU_SOURCE)
target_compile_options(ddprt_settings INTERFACE -Wall -Wextra -Wshadow -Wno-unused-parameter
                                                $<$<BOOL:${DDPRT_STRICT}>:-Werror>)

if(DDPRT_SANITIZE)
  set(sanitizers_address address,undefined,float-cast-overflow)
  set(sanitizers_thread thread)
  if(NOT sanitizers_${DDPRT_SANITIZE})
    message(FATAL_ERROR "DDPRT_SANITIZE is '${DDPRT_SANITIZE}', but must be address or thread")
  endif()
  set(flags -fsanitize=${sanitizers_${DDPRT_SANITIZE}} -fno-sanitize-recover=all)
  target_compile_options(ddprt_settings INTERFACE $<$<COMPILE_LANGUAGE:C>:${flags} -Og -g1 -fno-omit-frame-pointer>)
  target_link_options(ddprt_settings INTERFACE ${flags})
endif()

add_subdirectory(runtime)
add_subdirectory(kernels/cpu)
add_subdirectory(bindings)

if(DDPRT_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE nvcc_version)
  endif()
  # Ubuntu 22.04's own nvcc is 11.5, which would fail the whole build.
  if(nvcc_version MATCHES "release ([0-9.]+)" AND CMAKE_MATCH_1 VERSION_LESS 11.8)
    message(WARNING "${CMAKE_CUDA_COMPILER} is CUDA ${CMAKE_MATCH_1}, and ddprt needs 11.8: building for the CPU alone")
  elseif(CMAKE_CUDA_COMPILER)
    if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
      set(CMAKE_CUDA_ARCHITECTURES 80-real 90 CACHE STRING "The GPUs to build for")
    endif()
    enable_language(CUDA)
    add_subdirectory(runtime/cuda)
  else()
    message(STATUS "No CUDA compiler: building for the CPU alone")
  endif()
endif()

add_subdirectory(tools/packaging)

if(DDPRT_TESTS)
  enable_language(CXX)
  add_subdirectory(spec/support/cuda)
endif()
