# Defines the target LibTorch from a PyTorch package. The package's own find_package(Torch) fails on a machine with no
# CUDA toolkit, where Espalier must still build.
set(ESPALIER_TORCH_DIR "" CACHE PATH "The directory of a PyTorch package, which contains include/ and lib/")
if(NOT EXISTS ${ESPALIER_TORCH_DIR}/lib/libtorch_cpu.so)
  message(FATAL_ERROR "Set ESPALIER_TORCH_DIR to the directory of a PyTorch package, or run installers/setup.sh build")
endif()

# The package's include/ also has PyTorch's private versions of fmt and Protobuf, which must not hide the system's.
# The path is named after the package, so that changing it rebuilds everything.
string(SHA1 torch_hash ${ESPALIER_TORCH_DIR})
string(SUBSTRING ${torch_hash} 0 8 torch_hash)
set(torch_include_directory ${PROJECT_BINARY_DIR}/libtorch-${torch_hash})
file(MAKE_DIRECTORY ${torch_include_directory})
foreach(name ATen c10 torch)
  file(CREATE_LINK ${ESPALIER_TORCH_DIR}/include/${name} ${torch_include_directory}/${name} SYMBOLIC)
endforeach()

add_library(LibTorch INTERFACE IMPORTED)
target_include_directories(LibTorch INTERFACE ${torch_include_directory})
target_link_libraries(LibTorch INTERFACE ${ESPALIER_TORCH_DIR}/lib/libtorch_cpu.so ${ESPALIER_TORCH_DIR}/lib/libc10.so)

# No symbol of libtorch_cuda is referenced: it registers its operators when it is loaded.
if(EXISTS ${ESPALIER_TORCH_DIR}/lib/libtorch_cuda.so)
  target_link_libraries(LibTorch INTERFACE
    "-Wl,--push-state,--no-as-needed,${ESPALIER_TORCH_DIR}/lib/libtorch_cuda.so,--pop-state")
endif()

# at::parallel_for is inline, and runs on one thread in code compiled without OpenMP.
target_compile_options(LibTorch INTERFACE -fopenmp)
target_link_libraries(LibTorch INTERFACE gomp)
