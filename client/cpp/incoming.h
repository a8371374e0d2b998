// The download path of every call that receives tensors. They arrive as a bundle: their specs, then
// their bytes, in chunks.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "client/cpp/checksum_decoder.h"
#include "client/cpp/destination.h"
#include "client/cpp/merge_shards.h"
#include "client/cpp/received_rows.h"
#include "common/base/names.h"
#include "common/tensor/bundle_reader.h"
#include "gradwire/v1/tensor.pb.h"

namespace gradwire::internal {

// Receives one server's bundle, and decodes each chunk directly into its final memory.
class Incoming {
 public:
  // Receives into new memory from `pool`.
  explicit Incoming(BufferPool pool)
      : own_destination_(std::make_unique<Destination>(std::move(pool))),
        destination_(*own_destination_) {}
  // Receives `shard`'s part of each tensor into `destination`, which all shards share.
  Incoming(Destination& destination, Shard shard, MergedProgress* progress = nullptr)
      : destination_(destination), shard_(shard), progress_(progress) {}

  // If the bundle is a version of a model, call this before adding the first chunk.
  void set_version(uint64_t number) { version_ = number; }
  // If checksum() is wanted, call this before adding the first chunk.
  void find_checksums() { finds_checksums_ = true; }
  // Makes the rows of a sparse tensor overwrite those of the destination's tensor. Otherwise the
  // destination does not see sparse tensors. Call this before adding the first chunk.
  void write_rows() { writes_rows_ = true; }
  // Makes a top-k tensor fill the destination's tensor, and a delta change it. Otherwise the
  // destination gets their bytes. Call this before adding the first chunk.
  void expand_packed() { expands_packed_ = true; }
  // Returns true if a tensor did not hold what its delta starts from. It was left as it was.
  bool missed_delta() const { return missed_delta_; }
  // Returns the sparse tensors, by name.
  const std::map<std::string, ReceivedRows>& rows() const { return rows_; }
  // Returns the TensorChecksum of this shard's part of tensor `name`, if it was found.
  std::optional<uint64_t> checksum(std::string_view name) const;
  // Consumes the next chunk. complete() becomes true after the last one.
  absl::Status Add(const v1::TensorChunk& chunk);
  bool complete() const { return complete_; }
  // Returns the specs of the whole tensors, even if this shard sends only a part of each.
  const Layout& whole() const {
    return shard_.count > 1 || !rows_.empty() || !packed_.empty() ? whole_ : layout_;
  }
  // Returns the tensors, or none if the bundle is incomplete or did not go into new memory.
  std::vector<Tensor> TakeTensors() {
    return complete_ ? destination_.TensorsOf(whole()) : std::vector<Tensor>();
  }

 private:
  // Gets the memory for each tensor from the destination, and narrows it to this shard's part.
  absl::Status Place();
  // Returns whether the destination has a tensor for the one at `index`.
  bool IsPlaced(size_t index) const;
  // Completes the tensors that the bundle has no dense bytes for.
  absl::Status FillAliasesAndRows();
  absl::Status ExpandPacked();

  std::unique_ptr<Destination> own_destination_;
  Destination& destination_;
  const Shard shard_;
  MergedProgress* const progress_ = nullptr;
  uint64_t version_ = 0;
  uint64_t received_ = 0;
  Layout layout_;
  Layout whole_;
  // Where each tensor's bytes go. The span is empty for a tensor that another shard fills.
  Destination::Places places_;
  // Rows are received here, and not in `places_`.
  std::map<std::string, ReceivedRows> rows_;
  bool writes_rows_ = false;
  // The top-k tensors and deltas that are to be expanded are received here, by index.
  std::map<size_t, std::vector<std::byte>> packed_;
  bool expands_packed_ = false;
  bool missed_delta_ = false;
  std::optional<BundleReader> reader_;
  bool finds_checksums_ = false;
  std::optional<ChecksumDecoder> checksums_;
  bool complete_ = false;
};

// Returns the indices and the rows of each sparse tensor in the shards' results.
absl::StatusOr<std::vector<Tensor>> MergeRows(std::span<const Incoming* const> shards);

// Fails unless `a` and `b` have the same tensors, in any order. `what` describes the bundles in the
// error message, for example "their results".
absl::Status CheckSameTensors(const Incoming& a, const Incoming& b, std::string_view what);

}  // namespace gradwire::internal
