find_package(GTest REQUIRED CONFIG)
include(GoogleTest)

add_library(grpojit_test_support STATIC support/venue.cc fuzz/targets.cc)
target_compile_options(grpojit_test_support PUBLIC -O0)
target_link_libraries(grpojit_test_support PUBLIC grpojit_reference GTest::gmock)

function(grpojit_test_program name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE grpojit_test_support GTest::gmock_main)
  if(TARGET grpojit_host)
    add_dependencies(${name} grpojit_host)
  endif()
  # The tests share a cache, so that each kernel is compiled once.
  set(launcher ${CMAKE_COMMAND} -E env GRPOJIT_CACHE_DIR=${PROJECT_BINARY_DIR}/test-cache)
  set_target_properties(${name} PROPERTIES CROSSCOMPILING_EMULATOR "${launcher}")
  gtest_discover_tests(${name} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} NO_PRETTY_VALUES
                       DISCOVERY_MODE PRE_TEST TEST_FILTER "-Large.*" PROPERTIES TIMEOUT 600)
endfunction()

file(GLOB test_sources CONFIGURE_DEPENDS */*_test.cc)
# It runs against the fake driver, in a program of its own.
list(FILTER test_sources EXCLUDE REGEX /driver_test.cc$)
grpojit_test_program(grpojit_tests ${test_sources})
grpojit_unite_by_directory(grpojit_tests ${test_sources})
# CI has only one unit to use them.
if(NOT DEFINED ENV{CI})
  target_precompile_headers(grpojit_tests PRIVATE <gmock/gmock.h> support/venue.h)
endif()
# These take many gigabytes each.
gtest_discover_tests(grpojit_tests WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} NO_PRETTY_VALUES
                     DISCOVERY_MODE PRE_TEST TEST_FILTER "Large.*" PROPERTIES TIMEOUT 600 RESOURCE_LOCK memory)

# Once it is loaded, it is the libcuda.so.1 that the library finds.
add_library(grpojit_fake_driver SHARED cuda/fake_driver.cc)
target_include_directories(grpojit_fake_driver PRIVATE ${PROJECT_SOURCE_DIR})
target_include_directories(grpojit_fake_driver SYSTEM PRIVATE ${GRPOJIT_CUDA_INCLUDE_DIR})
set_target_properties(grpojit_fake_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/fake-driver)
grpojit_test_program(grpojit_driver_tests cuda/driver_test.cc)
target_link_libraries(grpojit_driver_tests PRIVATE grpojit_fake_driver)

add_executable(grpojit_c_abi_test c/c_abi_test.c)
set_target_properties(grpojit_c_abi_test PROPERTIES C_STANDARD 11 C_EXTENSIONS OFF)
target_compile_options(grpojit_c_abi_test PRIVATE -Wpedantic)
target_link_libraries(grpojit_c_abi_test PRIVATE grpojit m)
# A sanitized library needs the C++ half of the sanitizer's runtime.
if(CMAKE_CXX_FLAGS MATCHES -fsanitize)
  set_target_properties(grpojit_c_abi_test PROPERTIES LINKER_LANGUAGE CXX)
endif()
add_test(NAME CAbi COMMAND grpojit_c_abi_test)

add_library(grpojit_file_faults MODULE support/file_faults.cc)

if(GRPOJIT_BUILD_FUZZERS)
  foreach(target entry bundle manifest model_config case)
    add_executable(fuzz_${target} fuzz/fuzzer.cc)
    target_compile_definitions(fuzz_${target} PRIVATE GRPOJIT_FUZZ_TARGET="${target}")
    target_link_libraries(fuzz_${target} PRIVATE grpojit_test_support -fsanitize=fuzzer)
  endforeach()
endif()
