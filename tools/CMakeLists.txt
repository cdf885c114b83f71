find_package(CLI11 REQUIRED CONFIG)

file(GLOB case_sources CONFIGURE_DEPENDS case/*.cc)
add_library(grpojit_case STATIC ${case_sources})
grpojit_unite_by_directory(grpojit_case ${case_sources})
target_link_libraries(grpojit_case PUBLIC grpojit_internal)

file(GLOB reference_sources CONFIGURE_DEPENDS reference/*.cc)
add_library(grpojit_reference STATIC ${reference_sources})
grpojit_unite_by_directory(grpojit_reference ${reference_sources})
target_compile_options(grpojit_reference PRIVATE -O3)
target_link_libraries(grpojit_reference PUBLIC grpojit_case)

grpojit_embed(bench_files.cc grpojit::tools bench_files
              ${CMAKE_CURRENT_SOURCE_DIR}/bench/kernel_args.h ${CMAKE_CURRENT_SOURCE_DIR}/bench/kernels.h)
file(GLOB command_sources CONFIGURE_DEPENDS bench/*.cc commands/*.cc main.cc selftest/*.cc)
add_executable(grpojit_command ${command_sources} bench_files.cc)
grpojit_unite_by_directory(grpojit_command ${command_sources})
target_compile_options(grpojit_command PRIVATE $<$<CONFIG:Release>:-O1>)
set_target_properties(grpojit_command PROPERTIES OUTPUT_NAME grpojit)
target_link_libraries(grpojit_command PRIVATE grpojit_reference CLI11::CLI11)

# tidy.py loads it into clang-tidy, which has the symbols that it needs.
add_library(grpojit_tidy_scope MODULE EXCLUDE_FROM_ALL tidy_scope.cc)
target_include_directories(grpojit_tidy_scope SYSTEM PRIVATE ${LLVM_INCLUDE_DIRS})
target_compile_options(grpojit_tidy_scope PRIVATE -O0)
