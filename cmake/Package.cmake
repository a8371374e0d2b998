# What `cmake --install` leaves: the programs, the client libraries and the protos.

include(CMakePackageConfigHelpers)

set(libraries api base codec tensor protos wire client)
if(GRADWIRE_TORCH_CLIENT)
  list(APPEND libraries torch)
  install(FILES client/torch/gradwire/torch.h DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/gradwire)
endif()
list(TRANSFORM libraries PREPEND gradwire_)
install(TARGETS ${libraries} EXPORT GradwireTargets)
install(TARGETS gradwire)
if(GRADWIRE_SERVER)
  install(TARGETS gradwire-server)
  # The server looks for it here, whatever this system calls its folder of libraries.
  install(TARGETS gradwire_aggregator_module DESTINATION lib/gradwire)
endif()
install(DIRECTORY common/api/gradwire client/cpp/gradwire DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY protos/gradwire DESTINATION ${CMAKE_INSTALL_DATADIR}/gradwire/protos)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/Gradwire)
install(EXPORT GradwireTargets NAMESPACE Gradwire:: DESTINATION ${package_folder})
configure_package_config_file(cmake/GradwireConfig.cmake.in GradwireConfig.cmake
  INSTALL_DESTINATION ${package_folder})
write_basic_package_version_file(GradwireConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/GradwireConfig.cmake
  ${PROJECT_BINARY_DIR}/GradwireConfigVersion.cmake DESTINATION ${package_folder})
