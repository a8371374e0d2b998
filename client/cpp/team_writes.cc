#include "client/cpp/team_writes.h"

#include <algorithm>

#include "client/cpp/outgoing.h"

namespace gradwire::internal {

void TeamWrites::NoteCurrent(const TensorView& share, bool of_step) {
  Share& entry = shares_[share.spec.name];
  if (!entry.Is(share.bytes)) {
    if (entry.is_stepped && !of_step) return;
    entry = {share.bytes};
  }
  entry.is_stepped |= of_step;
  entry.known.watched = (leads_ || share.spec.part) && share.spec.alias_of.empty() &&
                        !IsSentWithGradients(share.spec);
  entry.known.NoteCurrent(share.spec.dtype, share.bytes, /*masks=*/true);
}

std::string TeamWrites::Mark(std::span<const MutableTensorView> weights) const {
  std::string marks;
  for (const MutableTensorView& share : weights) {
    const auto found = shares_.find(share.spec.name);
    const bool is_known = found != shares_.end() && found->second.Is(share.bytes);
    marks += is_known && found->second.known.HasChanged(share.spec.dtype, share.bytes) ? '1' : '0';
  }
  return marks;
}

std::vector<Written> TeamWrites::Capture(std::span<const MutableTensorView> weights,
                                         std::span<const std::string> marks) {
  std::vector<Written> written;
  for (uint32_t i = 0; i < weights.size(); ++i) {
    if (std::ranges::none_of(marks, [&](const std::string& each) { return each[i] == '1'; }))
      continue;
    Share& entry = shares_[weights[i].spec.name];
    if (!entry.Is(weights[i].bytes)) entry = {weights[i].bytes};
    written.push_back(entry.known.Capture(i, weights[i].spec.dtype, weights[i].bytes));
    entry.known.usual = true;
  }
  return written;
}

}  // namespace gradwire::internal
