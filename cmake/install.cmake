# What find_package(halfstep) finds.

include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/halfstep)

install(TARGETS halfstep EXPORT halfstep-targets)
install(DIRECTORY include/halfstep TYPE INCLUDE)
install(EXPORT halfstep-targets NAMESPACE halfstep:: DESTINATION ${package_dir})

foreach(engine IN LISTS HALFSTEP_ENGINES)
  install(TARGETS halfstep_${engine} EXPORT halfstep-${engine}-targets)
  install(EXPORT halfstep-${engine}-targets NAMESPACE halfstep:: DESTINATION ${package_dir})
endforeach()
install(FILES cmake/find_nccl.cmake DESTINATION ${package_dir})

configure_package_config_file(cmake/halfstep-config.cmake.in halfstep-config.cmake
  INSTALL_DESTINATION ${package_dir})
write_basic_package_version_file(halfstep-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/halfstep-config.cmake
              ${PROJECT_BINARY_DIR}/halfstep-config-version.cmake DESTINATION ${package_dir})
