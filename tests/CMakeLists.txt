find_package(GTest REQUIRED CONFIG)

file(GLOB reference_sources CONFIGURE_DEPENDS reference/*.cc)
add_library(grpojit_reference STATIC ${reference_sources})
target_compile_options(grpojit_reference PRIVATE -O3)
target_link_libraries(grpojit_reference PUBLIC grpojit_case)

file(GLOB test_sources CONFIGURE_DEPENDS *_test.cc support/*.cc)
add_executable(grpojit_tests ${test_sources})
target_compile_options(grpojit_tests PRIVATE -O0)
target_link_libraries(grpojit_tests PRIVATE grpojit_reference GTest::gmock_main)
if(TARGET grpojit_host)
  add_dependencies(grpojit_tests grpojit_host)
endif()

# The tests share a cache, so that each kernel is compiled once.
include(GoogleTest)
set(launcher ${CMAKE_COMMAND} -E env GRPOJIT_CACHE_DIR=${PROJECT_BINARY_DIR}/test-cache)
set_target_properties(grpojit_tests PROPERTIES CROSSCOMPILING_EMULATOR "${launcher}")
gtest_discover_tests(grpojit_tests WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} NO_PRETTY_VALUES
                     DISCOVERY_MODE PRE_TEST TEST_FILTER "-Large.*" PROPERTIES TIMEOUT 600)
# These take many gigabytes each.
gtest_discover_tests(grpojit_tests WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} NO_PRETTY_VALUES
                     DISCOVERY_MODE PRE_TEST TEST_FILTER "Large.*" PROPERTIES TIMEOUT 600 RESOURCE_LOCK memory)
