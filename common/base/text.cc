#include "common/base/text.h"

#include <array>
#include <bit>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace gradwire {

std::string_view Truncated(std::string_view text, size_t bytes) {
  if (text.size() <= bytes) return text;
  while (bytes > 0 && (static_cast<unsigned char>(text[bytes]) & 0xC0) == 0x80) --bytes;
  return text.substr(0, bytes);
}

std::string Printable(std::string_view text) {
  std::string shown;
  for (const char c : text) {
    shown += absl::ascii_iscntrl(c) ? absl::CHexEscape({&c, 1}) : std::string(1, c);
  }
  return shown;
}

std::string Quoted(std::string_view text) {
  const std::string_view shown = Truncated(text, 160);
  return absl::StrCat("\"", absl::Utf8SafeCHexEscape(shown),
                      shown.size() < text.size() ? "...\"" : "\"");
}

std::string FormatBytes(uint64_t bytes) {
  if (bytes < 1024) return absl::StrCat(bytes, " B");
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  const int power = (63 - std::countl_zero(bytes)) / 10;
  return absl::StrFormat("%.1f %s", std::ldexp(static_cast<double>(bytes), -10 * power),
                         kUnits.at(power - 1));
}

std::string FormatType(const TensorSpec& spec) {
  const bool is_part = spec.part && !spec.sparse;
  const Shape& shape = is_part ? spec.part->shape : spec.shape;
  std::string text = absl::StrCat(NameOf(spec.dtype), " (", absl::StrJoin(shape, ", "), ")");
  if (!is_part) return text;
  return absl::StrCat(text, " [", absl::StrJoin(spec.shape, ", "), " elements from ",
                      spec.part->first_element, "]");
}

std::string FormatNames(std::span<const std::string> names) {
  constexpr size_t kShown = 8;
  if (names.empty()) return "nobody";
  if (names.size() <= kShown) return absl::StrJoin(names, ", ");
  return absl::StrCat(absl::StrJoin(names.first(kShown), ", "), " and ", names.size() - kShown,
                      " more");
}

const std::map<std::string, Encoding>& EncodingsByName() {
  static const std::map<std::string, Encoding> kEncodings = {{"none", Encoding::kNone},
                                                             {"fp16", Encoding::kFp16},
                                                             {"bf16", Encoding::kBf16},
                                                             {"int8", Encoding::kInt8},
                                                             {"topk", Encoding::kTopK}};
  return kEncodings;
}

std::string FormatSettings(const TableSettings& settings) {
  const auto* replay = std::get_if<ReplaySettings>(&settings.kind);
  std::string text =
      absl::StrCat(replay != nullptr ? "a replay" : "a queue", " (capacity ", settings.capacity);
  if (settings.max_bytes > 0) absl::StrAppend(&text, ", max_bytes ", settings.max_bytes);
  if (settings.durable) text += ", durable";
  if (replay != nullptr) return absl::StrCat(text, ", alpha ", replay->alpha, ")");
  const auto& queue = std::get<QueueSettings>(settings.kind);
  if (queue.drop_oldest) text += ", drop_oldest";
  if (queue.group_timeout != QueueSettings().group_timeout)
    absl::StrAppend(&text, ", group_timeout ", queue.group_timeout.count(), " s");
  return text + ")";
}

std::string_view NameOf(const Algorithm& algorithm) {
  constexpr std::array kNames = {"SGD", "Adam", "AdamW", "RMSprop", "Adagrad"};
  static_assert(kNames.size() == std::variant_size_v<Algorithm>);
  return kNames.at(algorithm.index());
}

}  // namespace gradwire
