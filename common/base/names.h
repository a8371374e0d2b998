#pragma once

#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "gradwire/model.h"

namespace gradwire {

// Model, group, table and worker names match [A-Za-z0-9_][A-Za-z0-9_.:-]{0,127}. '@' is kept for
// shards. `kind` is for the message, such as "model".
absl::Status CheckName(std::string_view kind, std::string_view name);

// Tags, request ids and metric names are any text, of bounded length.
absl::Status CheckLabel(std::string_view kind, std::string_view label);

// Of its keys and values.
size_t SizeOf(const Metadata& metadata);
absl::Status CheckMetadata(const Metadata& metadata);

// 16 hexadecimal digits, for epochs, model ids and request ids.
std::string RandomId();

}  // namespace gradwire
