// Values as they appear in messages, logs and tables.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>

#include "gradwire/table.h"
#include "gradwire/tensor.h"
#include "gradwire/training.h"

namespace gradwire {

// The longest prefix of at most `bytes` that does not split a UTF-8 character.
std::string_view Truncated(std::string_view text, size_t bytes);

// Control characters escaped, so that a user's text cannot forge a log line or drive a terminal.
std::string Printable(std::string_view text);

// Printable, shortened and in quotes.
std::string Quoted(std::string_view text);

// "1.5 GiB"
std::string FormatBytes(uint64_t bytes);

// "float32 (2, 3)"
std::string FormatType(const TensorSpec& spec);

// "a, b, c and 12 more", or "nobody".
std::string FormatNames(std::span<const std::string> names);

// "none", "fp16", "bf16" and "int8", as flags spell them.
const std::map<std::string, Encoding>& EncodingsByName();

// "a queue (capacity 8, drop_oldest)"
std::string FormatSettings(const TableSettings& settings);

// "AdamW"
std::string_view NameOf(const Algorithm& algorithm);

}  // namespace gradwire
