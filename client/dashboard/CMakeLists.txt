# The page's files are compiled into the program, so that it is all that a user needs.
set(page ${CMAKE_CURRENT_SOURCE_DIR}/page)
file(GLOB_RECURSE page_files CONFIGURE_DEPENDS ${page}/*)
set(embedded ${CMAKE_CURRENT_BINARY_DIR}/page_files.cc)
add_custom_command(
  OUTPUT ${embedded}
  COMMAND ${CMAKE_COMMAND} -DFOLDER=${page} -DOUTPUT=${embedded} -P ${CMAKE_CURRENT_SOURCE_DIR}/embed.cmake
  DEPENDS ${page_files} embed.cmake)

gradwire_library(dashboard
  SOURCES dashboard.cc detail.cc http_server.cc overview.cc source.cc subject.cc ${embedded}
  PUBLIC gradwire_client PRIVATE gradwire_base nlohmann_json::nlohmann_json OpenSSL::Crypto)
set_source_files_properties(http_server.cc ${embedded} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# Only the header is used. The package's own target would add TLS and compression libraries.
find_path(HTTPLIB_INCLUDE_DIR httplib.h REQUIRED)
target_include_directories(gradwire_dashboard SYSTEM PRIVATE ${HTTPLIB_INCLUDE_DIR})
