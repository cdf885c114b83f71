# What `cmake --install` gives: the library, its headers, the command, and a CMake and pkg-config
# package. A wheel holds the same in its folder _grpojit.

set(installed_targets grpojit_command)
if(TARGET grpojit_host)
  list(APPEND installed_targets grpojit_host)
endif()

# The library looks for the CPU plugin beside itself, and the command in ../lib.
set(CMAKE_INSTALL_LIBDIR lib CACHE PATH "")
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/grpojit)

install(TARGETS grpojit EXPORT grpojit INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS ${installed_targets} LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
install(DIRECTORY lib/include/grpojit TYPE INCLUDE)
install(EXPORT grpojit NAMESPACE grpojit:: FILE grpojit-config.cmake DESTINATION ${package_dir})
write_basic_package_version_file(grpojit-config-version.cmake COMPATIBILITY AnyNewerVersion)
file(RELATIVE_PATH prefix_from_pc ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_PREFIX})
configure_file(tools/packaging/grpojit.pc.in grpojit.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/grpojit-config-version.cmake DESTINATION ${package_dir})
install(FILES ${PROJECT_BINARY_DIR}/grpojit.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

if(SKBUILD)
  # A wheel cannot hold links, so the library has one name.
  set_property(TARGET grpojit PROPERTY VERSION)
  set_property(TARGET grpojit PROPERTY SOVERSION)
  # Where Abseil is a shared library, the wheel carries it. Unlike a RUNPATH, an RPATH also serves
  # Abseil's own needs.
  foreach(target grpojit grpojit_command)
    set_target_properties(${target} PROPERTIES INSTALL_RPATH $ORIGIN/../lib)
    target_link_options(${target} PRIVATE -Wl,--disable-new-dtags)
  endforeach()
  install(CODE [[
    file(GET_RUNTIME_DEPENDENCIES EXECUTABLES $<TARGET_FILE:grpojit_command> LIBRARIES $<TARGET_FILE:grpojit>
         RESOLVED_DEPENDENCIES_VAR carried PRE_INCLUDE_REGEXES libabsl PRE_EXCLUDE_REGEXES .)
    foreach(library ${carried})
      get_filename_component(name ${library} NAME)
      file(REAL_PATH ${library} real)
      file(INSTALL ${real} DESTINATION ${CMAKE_INSTALL_PREFIX}/lib RENAME ${name})
    endforeach()]])
else()
  # A wheel has these in its metadata.
  install(FILES LICENSE THIRD_PARTY_NOTICES TYPE DOC)
endif()
