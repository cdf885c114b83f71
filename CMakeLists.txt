cmake_minimum_required(VERSION 3.22)
file(STRINGS lib/base/version.h version REGEX kVersion)
string(REGEX MATCH "[0-9]+[0-9.]+" version "${version}")
project(grpojit VERSION ${version} LANGUAGES C CXX)

option(GRPOJIT_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(GRPOJIT_BUILD_HOST_PLUGIN "Build the CPU target, which needs Clang 19 and OpenBLAS" ON)
option(GRPOJIT_BUILD_FUZZERS "Build the libFuzzer targets, which need Clang" OFF)
option(GRPOJIT_WERROR "Make warnings errors" OFF)

if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
# Most of a build goes on headers, so a release compiles the sources of each directory as one unit.
if(CMAKE_BUILD_TYPE STREQUAL Release AND NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
# Designated initialisers leave fields out on purpose. The other two are notes from GCC 12 about
# its own standard library and about an ABI change in GCC 4.6.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -Wno-psabi
                    $<$<CXX_COMPILER_ID:GNU>:-Wno-restrict> $<$<BOOL:${GRPOJIT_WERROR}>:-Werror>
                    -ffunction-sections -fdata-sections)
add_link_options(-Wl,--gc-sections -Wl,--as-needed)

find_package(Threads REQUIRED)
find_package(absl REQUIRED CONFIG)
find_package(LLVM 19.1 REQUIRED CONFIG HINTS /usr/lib/llvm-19/lib/cmake/llvm)
# Only headers are needed here: the driver, NVRTC and cuBLASLt are opened at run time.
find_path(GRPOJIT_CUDA_INCLUDE_DIR cudaTypedefs.h REQUIRED
          HINTS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda PATH_SUFFIXES include nvidia/cu13/include)
# The library also looks for NVRTC there, unless it is for a wheel, whose build directories are
# temporary.
if(NOT SKBUILD)
  get_filename_component(cuda_root ${GRPOJIT_CUDA_INCLUDE_DIR} DIRECTORY)
endif()

function(grpojit_unite_by_directory target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP)
  foreach(source ${ARGN})
    cmake_path(GET source PARENT_PATH directory)
    cmake_path(GET directory FILENAME group)
    # CI never builds twice, so it loses nothing by one unit for the whole target.
    if(DEFINED ENV{CI})
      set(group all)
    endif()
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()

function(grpojit_embed output namespace function)
  set(script ${PROJECT_SOURCE_DIR}/tools/embed_files.sh)
  add_custom_command(OUTPUT ${output} DEPENDS ${script} ${ARGN} VERBATIM
                     COMMAND sh ${script} ${output} ${namespace} ${function} ${PROJECT_SOURCE_DIR} ${ARGN})
endfunction()

file(GLOB_RECURSE template_files CONFIGURE_DEPENDS templates/*.h)
grpojit_embed(embedded_templates.cc grpojit::jit template_files ${template_files})

# The library with its internals in reach, for the command and the tests.
file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS cache/*.cc lib/*.cc)
list(FILTER library_sources EXCLUDE REGEX /lib/host/plugin/)
add_library(grpojit_internal STATIC ${library_sources} embedded_templates.cc)
grpojit_unite_by_directory(grpojit_internal ${library_sources})
target_include_directories(grpojit_internal PUBLIC ${PROJECT_SOURCE_DIR} lib/include)
target_include_directories(grpojit_internal SYSTEM PUBLIC ${LLVM_INCLUDE_DIRS} ${GRPOJIT_CUDA_INCLUDE_DIR})
set_source_files_properties(lib/cuda/toolkit.cc PROPERTIES COMPILE_DEFINITIONS GRPOJIT_BUILD_CUDA_ROOT="${cuda_root}")
target_link_libraries(grpojit_internal PUBLIC absl::cleanup absl::node_hash_map absl::statusor
                      absl::str_format absl::strings LLVMObject LLVMSupport Threads::Threads ${CMAKE_DL_LIBS})

set(export_options -Wl,--version-script=${PROJECT_SOURCE_DIR}/lib/exports.map)
# A sanitizer's runtime is in the program, and must stay in reach of what it loads.
if(NOT CMAKE_CXX_FLAGS MATCHES -fsanitize)
  list(APPEND export_options -Wl,--no-undefined -Wl,--exclude-libs,ALL)
endif()

add_library(grpojit SHARED $<TARGET_OBJECTS:grpojit_internal>)
add_library(grpojit::grpojit ALIAS grpojit)
target_include_directories(grpojit PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/lib/include>)
target_compile_features(grpojit PUBLIC cxx_std_20)
target_link_libraries(grpojit PRIVATE grpojit_internal)
target_link_options(grpojit PRIVATE ${export_options})
set_target_properties(grpojit PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)

if(GRPOJIT_BUILD_HOST_PLUGIN)
  find_library(GRPOJIT_CLANG_LIBRARY clang-cpp REQUIRED HINTS ${LLVM_LIBRARY_DIRS} NO_DEFAULT_PATH)
  find_library(GRPOJIT_BLAS_LIBRARY openblas REQUIRED)
  file(GLOB plugin_sources CONFIGURE_DEPENDS lib/host/plugin/*.cc)
  add_library(grpojit_host MODULE ${plugin_sources})
  grpojit_unite_by_directory(grpojit_host ${plugin_sources})
  target_include_directories(grpojit_host PRIVATE ${PROJECT_SOURCE_DIR})
  target_include_directories(grpojit_host SYSTEM PRIVATE ${LLVM_INCLUDE_DIRS})
  target_link_libraries(grpojit_host PRIVATE ${GRPOJIT_CLANG_LIBRARY} LLVM ${GRPOJIT_BLAS_LIBRARY})
  target_link_options(grpojit_host PRIVATE ${export_options})
endif()

add_subdirectory(tools)
include(tools/packaging/install.cmake)
if(GRPOJIT_BUILD_TESTS)
  enable_testing()
  add_subdirectory(examples)
  add_subdirectory(tests)
endif()
