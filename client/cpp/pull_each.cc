// Implements Client::PullEach, which hands over a version's tensors one at a time.
#include <algorithm>
#include <deque>
#include <numeric>

#include "client/cpp/errors.h"
#include "client/cpp/puller.h"
#include "common/wire/chunks.h"
#include "gradwire/client.h"

namespace gradwire {
namespace {

// Reads the shards' replies only as far as the next tensor needs. They are read in turn on one
// thread, while flow control lets each server send ahead.
class TensorCursor {
 public:
  TensorCursor(const internal::Shards& shards, internal::Puller& puller, const Progress& progress)
      : shards_(shards),
        puller_(puller),
        progress_(progress, shards.size()),
        parts_(shards.size()) {}

  // Reads the specs, and returns those of the whole tensors.
  absl::StatusOr<const Layout*> Begin() {
    for (uint32_t shard = 0; shard < shards_.size(); ++shard) {
      while (!parts_[shard].reader) GW_RETURN_IF_ERROR(ReadChunk(shard));
    }
    return &whole_;
  }

  // Returns the bytes of tensor `index`. Call it for every tensor in order.
  absl::StatusOr<Buffer> Take(size_t index) {
    for (uint32_t shard = 0; shard < shards_.size(); ++shard) {
      const Part& part = parts_[shard];
      const Position end{index, part.layout[index].own_elements()};
      while (end.element > 0 && part.filled < end) GW_RETURN_IF_ERROR(ReadChunk(shard));
    }
    return std::move(tensors_[index]);
  }

  absl::Status End() {
    for (uint32_t shard = 0; shard < shards_.size(); ++shard) {
      while (!parts_[shard].has_ended) GW_RETURN_IF_ERROR(ReadChunk(shard));
    }
    return absl::OkStatus();
  }

 private:
  struct Part {
    Layout layout;
    std::optional<BundleReader> reader;
    Position filled;
    uint64_t received = 0;
    bool has_ended = false;
  };

  absl::Status ReadChunk(uint32_t shard) {
    Part& part = parts_[shard];
    if (part.has_ended) return internal::EndedEarly();
    const absl::StatusOr<bool> more = puller_.ReadChunk(shard, [&](const v1::TensorChunk& chunk) {
      if (!part.reader) {
        GW_RETURN_IF_ERROR(wire::AddSpecs(chunk, part.layout));
        if (!wire::EndsSpecs(chunk)) return absl::OkStatus();
        GW_RETURN_IF_ERROR(AdoptSpecs(shard));
        part.reader.emplace(part.layout, [this, &part](const Run& run) { return Fill(part, run); });
      }
      progress_.Report(shard, part.received += chunk.data().size(), part.layout.wire_bytes());
      return part.reader->Consume(chunk.data());
    });
    part.has_ended = !more.value_or(true);
    return shards_.From(shard, more.status());
  }

  absl::Status AdoptSpecs(uint32_t shard) {
    GW_ASSIGN_OR_RETURN(Layout whole, internal::WholeLayout(shards_, parts_[shard].layout));
    if (shard > 0) {
      if (whole == whole_) return absl::OkStatus();
      return Error(Reason::kShardsDiffer,
                   "the shards list different tensors: push the model again");
    }
    whole_ = std::move(whole);
    tensors_.resize(whole_.size());
    return absl::OkStatus();
  }

  absl::Status Fill(Part& part, const Run& run) {
    Buffer& tensor = tensors_[run.tensor];
    if (!tensor) tensor = shards_.first().pool().Allocate(whole_[run.tensor].plain_bytes());
    const TensorSpec& spec = part.layout[run.tensor].spec;
    const uint64_t first = shards_.several() && spec.part ? spec.part->first_element : 0;
    part.filled = {run.tensor, run.first_element + run.elements};
    return DecodeRun(part.layout, run, tensor.get() + first * SizeOf(spec.dtype));
  }

  const internal::Shards& shards_;
  internal::Puller& puller_;
  internal::MergedProgress progress_;
  std::deque<Part> parts_;
  Layout whole_;
  std::vector<Buffer> tensors_;
};

// Returns the tensors' indices in their order, except that aliases directly follow their owner.
std::vector<uint32_t> OwnersWithAliases(const Layout& layout) {
  std::vector<uint32_t> order(layout.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](uint32_t index) { return layout[index].owner; });
  return order;
}

}  // namespace

absl::StatusOr<std::optional<ModelInfo>> Client::PullEach(
    std::string_view model, const std::function<absl::Status(const Tensor&)>& on_tensor,
    const PullOptions& options) const {
  const internal::Countdown wait(options.wait);
  const internal::PullTarget aim;
  PullOptions order = options;
  size_t delivered = 0;
  // The callback's error is kept apart, so that it is never retried.
  absl::Status refusal;
  const auto attempt = [&]() -> absl::StatusOr<std::optional<ModelInfo>> {
    internal::Puller puller(*shards_, model, order, aim);
    GW_ASSIGN_OR_RETURN(std::optional<ModelInfo> info, puller.Agree(order.have, wait.Left()));
    if (!info) return info;
    TensorCursor cursor(*shards_, puller, order.progress);
    GW_ASSIGN_OR_RETURN(const Layout* layout, cursor.Begin());
    Buffer bytes;
    size_t count = 0;
    for (const uint32_t index : OwnersWithAliases(*layout)) {
      const Layout::Entry& entry = (*layout)[index];
      if (!entry.is_alias()) {
        bytes.reset();
        GW_ASSIGN_OR_RETURN(bytes, cursor.Take(index));
      }
      if (count++ < delivered) continue;
      // A retry must go on with the same version.
      order.version = info->version;
      ++delivered;
      refusal = on_tensor({entry.spec, {bytes.get(), (*layout)[entry.owner].plain_bytes()}, bytes});
      if (!refusal.ok()) return info;
    }
    GW_RETURN_IF_ERROR(cursor.End());
    return info;
  };
  absl::StatusOr<std::optional<ModelInfo>> pulled = internal::RetriesOf(*shards_).Run(attempt);
  GW_RETURN_IF_ERROR(refusal);
  return pulled;
}

}  // namespace gradwire
