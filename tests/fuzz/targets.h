// One function for each parser. It takes any bytes, and aborts if the parser breaks a promise.
#pragma once

#include <map>
#include <string>
#include <string_view>

namespace gradwire::fuzz {

void Chunks(std::string_view input);
void Codecs(std::string_view input);
void Deltas(std::string_view input);
void TopK(std::string_view input);
void Safetensors(std::string_view input);
void Checkpoints(std::string_view input);

using Target = void (*)(std::string_view);

inline std::map<std::string, Target> TargetsByName() {
  return {{"chunks", Chunks}, {"codecs", Codecs},           {"deltas", Deltas},
          {"topk", TopK},     {"safetensors", Safetensors}, {"checkpoints", Checkpoints}};
}

}  // namespace gradwire::fuzz
