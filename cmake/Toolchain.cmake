if(NOT CMAKE_CXX_COMPILER_ID STREQUAL GNU OR CMAKE_CXX_COMPILER_VERSION VERSION_LESS 16)
  message(FATAL_ERROR "Espalier needs GCC 16 or later, and ${CMAKE_CXX_COMPILER} is ${CMAKE_CXX_COMPILER_ID} "
    "${CMAKE_CXX_COMPILER_VERSION}. Name another in CC and CXX, and delete ${PROJECT_BINARY_DIR}")
endif()

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

include_directories(${PROJECT_SOURCE_DIR})
add_compile_definitions(ESPALIER_VERSION="${PROJECT_VERSION}")

# Designated initializers leave out members on purpose.
set(warnings -Wall -Wextra -Wshadow -Wno-missing-field-initializers $<$<BOOL:${ESPALIER_WERROR}>:-Werror>)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${warnings}>")

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER
    env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} CCACHE_SLOPPINESS=pch_defines,time_macros ${CCACHE})
endif()
find_program(MOLD mold)
if(MOLD)
  add_link_options(-fuse-ld=mold)
endif()

# CUDA 13 rejects a GCC after 15 as its host compiler, and a standard after C++20.
if(NOT DEFINED ENV{CUDAHOSTCXX})
  find_program(CMAKE_CUDA_HOST_COMPILER NAMES g++-15 g++-14 g++-13 g++-12 g++)
endif()
# check_language would try the default compiler as the host, and on failing would quietly build for the CPU alone.
find_program(CMAKE_CUDA_COMPILER NAMES $ENV{CUDACXX} nvcc)
if(CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_STANDARD 20)
  # Machine code for Ampere, Hopper and Blackwell, and PTX for later GPUs. -DCMAKE_CUDA_ARCHITECTURES or CUDAARCHS wins.
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE gpu_codes)
    if(gpu_codes MATCHES sm_120)
      set(CMAKE_CUDA_ARCHITECTURES 80-real 90-real 100-real 120)
    else()
      set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
    endif()
  endif()
  # The default would build NVIDIA's runtime into our programs, and so into the packages.
  set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
  enable_language(CUDA)
  # Or the linker would find that older compiler's libstdc++ first.
  list(FILTER CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES EXCLUDE REGEX "/gcc/|^(/usr)?/lib")
  # The loader does not know where NVIDIA's wheels keep that runtime, nor a toolkit that was only unpacked.
  find_path(ESPALIER_CUDA_RUNTIME_DIR libcudart.so PATHS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES} NO_DEFAULT_PATH NO_CACHE)
  if(ESPALIER_CUDA_RUNTIME_DIR)
    list(APPEND CMAKE_BUILD_RPATH ${ESPALIER_CUDA_RUNTIME_DIR})
  endif()
  add_compile_options("$<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<BOOL:${ESPALIER_WERROR}>>:--Werror=all-warnings>")
endif()
