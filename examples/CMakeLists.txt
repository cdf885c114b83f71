# A project of its own, against an installed grpojit:
#   cmake -S examples -B build-examples -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build-examples
cmake_minimum_required(VERSION 3.22)
project(grpojit_examples LANGUAGES CXX)

if(NOT TARGET grpojit::grpojit)
  find_package(grpojit 0.1 REQUIRED)
endif()

function(add_example name)
  add_executable(grpojit_example_${name} ${name}.cc)
  target_link_libraries(grpojit_example_${name} PRIVATE grpojit::grpojit ${ARGN})
endfunction()

add_example(loss)
add_example(train)

find_package(CUDAToolkit QUIET)
find_library(NCCL_LIBRARY nccl HINTS ${CUDAToolkit_LIBRARY_DIR} /usr/local/cuda/lib64)
if(CUDAToolkit_FOUND)
  add_example(decode CUDA::cudart)
  add_example(score CUDA::cudart)
  if(NCCL_LIBRARY)
    add_example(shard CUDA::cudart ${NCCL_LIBRARY} pthread)
  endif()
endif()
