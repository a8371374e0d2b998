#include "server/rpc/joined_shares.h"

#include <algorithm>

#include "common/base/limits.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "gradwire/error.h"
#include "server/reduce/tensor_list.h"

namespace gradwire::server {
namespace {

// The elements [first, stop) of a whole tensor.
struct SharePiece {
  uint64_t first = 0;
  uint64_t stop = 0;
  const std::byte* values = nullptr;
};

absl::Status RanksDiffer(std::string_view name, std::string_view how) {
  return Error(Reason::kTensorMismatch, "the ranks of the team ", how, " tensor ", Quoted(name),
               ": make the same call, with the same model, on every rank");
}

bool AreOfOneTensor(const TensorSpec& a, const TensorSpec& b) {
  return a.part && b.part && a.part->shape == b.part->shape && a.dtype == b.dtype &&
         a.is_buffer == b.is_buffer && a.alias_of.empty() && b.alias_of.empty();
}

// Returns the pieces of each of rank 0's tensors. An undivided tensor is one piece.
absl::StatusOr<std::vector<std::vector<SharePiece>>> PiecesOf(const std::vector<Share>& shares) {
  const Layout& listed = *shares[0].bundle.layout;
  std::vector<std::vector<SharePiece>> pieces(listed.size());
  for (const Share& share : shares) {
    const Layout& layout = *share.bundle.layout;
    for (size_t i = 0; i < layout.size(); ++i) {
      const TensorSpec& spec = layout[i].spec;
      const std::optional<uint32_t> place = listed.Find(spec.name);
      if (!place || (&share != shares.data() && !AreOfOneTensor(spec, listed[*place].spec)))
        return RanksDiffer(spec.name, "disagree on");
      const uint64_t first = spec.part ? spec.part->first_element : 0;
      pieces[*place].push_back({first, first + layout[i].elements, share.bundle.tensors[i].get()});
    }
  }
  return pieces;
}

// Appends the runs of tensor number `tensor`, and returns the elements that they cover.
absl::StatusOr<SharePiece> AddRuns(size_t tensor, const TensorSpec& spec,
                                   std::vector<SharePiece>& pieces, std::vector<Run>& runs) {
  std::ranges::sort(pieces, {}, &SharePiece::first);
  const size_t size = SizeOf(spec.dtype);
  SharePiece covered{pieces.front().first, pieces.front().first};
  for (const SharePiece& piece : pieces) {
    if (piece.first > covered.stop) return RanksDiffer(spec.name, "left a gap in");
    while (covered.stop < piece.stop) {
      const uint64_t count = std::min<uint64_t>(piece.stop - covered.stop, kChunkBytes / size);
      runs.push_back({tensor, covered.stop - covered.first, count,
                      piece.values + (covered.stop - piece.first) * size});
      covered.stop += count;
    }
  }
  return covered;
}

}  // namespace

absl::StatusOr<JoinedShares> JoinShares(std::vector<Share> shares, bool sharded) {
  GW_ASSIGN_OR_RETURN(auto pieces, PiecesOf(shares));
  const auto layout = std::make_shared<Layout>();
  std::vector<Run> runs;
  for (const Layout::Entry& entry : *shares[0].bundle.layout) {
    const size_t tensor = layout->size();
    TensorSpec spec = entry.spec;
    if (entry.is_alias()) {
      spec.shape = (*layout)[entry.owner].spec.shape;
      spec.part = (*layout)[entry.owner].spec.part;
      GW_RETURN_IF_ERROR(layout->Add(std::move(spec)));
      continue;
    }
    GW_ASSIGN_OR_RETURN(const SharePiece covered, AddRuns(tensor, spec, pieces[tensor], runs));
    if (spec.part && sharded) {
      spec.shape = {covered.stop - covered.first};
      spec.part->first_element = covered.first;
    } else if (spec.part) {
      spec.shape = std::move(spec.part->shape);
      spec.part.reset();
      if ((covered.stop - covered.first) * SizeOf(spec.dtype) != PlainBytes(spec))
        return RanksDiffer(spec.name, "left a gap in");
    }
    GW_RETURN_IF_ERROR(layout->Add(std::move(spec)));
  }
  return JoinedShares{layout, std::move(runs), std::move(shares)};
}

}  // namespace gradwire::server
