find_package(GTest REQUIRED CONFIG)

file(GLOB reference_sources CONFIGURE_DEPENDS reference/*.cc)
add_library(grpojit_reference STATIC ${reference_sources})
target_compile_options(grpojit_reference PRIVATE -O3)
target_link_libraries(grpojit_reference PUBLIC grpojit_case)

file(GLOB test_sources CONFIGURE_DEPENDS *_test.cc support/*.cc)
add_executable(grpojit_tests ${test_sources})
target_compile_options(grpojit_tests PRIVATE -O0)
target_link_libraries(grpojit_tests PRIVATE grpojit_reference GTest::gmock_main)
