// The files of client/dashboard/page, which embed.cmake compiles into the program.
#pragma once

#include <map>
#include <string_view>

namespace gradwire::dashboard {

// Maps each file's path within the folder to its bytes.
using Files = std::map<std::string_view, std::string_view>;

const Files& PageFiles();

}  // namespace gradwire::dashboard
