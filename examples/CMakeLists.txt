add_executable(grpojit_example_loss loss.cc)
target_link_libraries(grpojit_example_loss PRIVATE grpojit::grpojit)
