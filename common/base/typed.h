// Values as people type them, in flags, variables and options.
#pragma once

#include <string>
#include <string_view>

namespace gradwire {

inline constexpr const char* kDefaultAddress = "127.0.0.1:50051";
inline constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

// Without spaces around it, or what a file from Windows adds: a byte order mark and a CR.
std::string Trimmed(std::string_view text);

// Trimmed, and empty if it is not set.
std::string Variable(const char* name);

// A shell leaves the ~ of --flag=~/file alone.
std::string ExpandHome(std::string path);

// HOST:PORT, with an IPv6 host in brackets.
bool IsAddress(std::string_view text);

}  // namespace gradwire
