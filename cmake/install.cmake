# Installs the library with its headers, a CMake package and a pkg-config file. In a wheel they go
# inside the Python package, so all of them find each other by relative paths.

if(SKBUILD)
  set(lib stepwire/lib)
  set(include stepwire/include)
else()
  include(GNUInstallDirs)
  set(lib "${CMAKE_INSTALL_LIBDIR}")
  set(include "${CMAKE_INSTALL_INCLUDEDIR}")
endif()

install(TARGETS stepwire EXPORT stepwire LIBRARY DESTINATION "${lib}" INCLUDES DESTINATION "${include}")
install(DIRECTORY csrc/include/ DESTINATION "${include}")

include(CMakePackageConfigHelpers)
write_basic_package_version_file(stepwireConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(EXPORT stepwire NAMESPACE stepwire:: FILE stepwireConfig.cmake DESTINATION "${lib}/cmake/stepwire")
install(FILES "${PROJECT_BINARY_DIR}/stepwireConfigVersion.cmake" DESTINATION "${lib}/cmake/stepwire")

cmake_path(ABSOLUTE_PATH lib BASE_DIRECTORY "${CMAKE_INSTALL_PREFIX}" OUTPUT_VARIABLE full_lib)
cmake_path(ABSOLUTE_PATH include BASE_DIRECTORY "${CMAKE_INSTALL_PREFIX}" OUTPUT_VARIABLE full_include)
cmake_path(RELATIVE_PATH full_include BASE_DIRECTORY "${full_lib}" OUTPUT_VARIABLE lib_to_include)
configure_file(cmake/stepwire.pc.in stepwire.pc @ONLY)
install(FILES "${PROJECT_BINARY_DIR}/stepwire.pc" DESTINATION "${lib}/pkgconfig")
