#include "server/reduce/upload/layout_matcher.h"

#include <algorithm>

#include "common/base/names.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "gradwire/error.h"
#include "server/reduce/upload/contribution.h"

namespace gradwire::server {
namespace {

absl::Status CheckFits(const TensorSpec& sent, const TensorSpec& held) {
  const bool types_agree = sent.dtype == held.dtype || (IsFloat(sent.dtype) && IsFloat(held.dtype));
  if (sent.shape != held.shape || sent.part != held.part || !types_agree) {
    return Error(Reason::kTensorMismatch, "tensor ", Quoted(sent.name), " was sent as ",
                 FormatType(sent), " but the model's is ", FormatType(held),
                 ": send it with the model's type and shape, or push the new model first");
  }
  if (sent.is_buffer != held.is_buffer) {
    return Error(Reason::kTensorMismatch, "tensor ", Quoted(sent.name),
                 held.is_buffer ? " is a buffer in the model: send its value with is_buffer set"
                                : " is not a buffer in the model: send its gradient without "
                                  "is_buffer, or push the model again with it marked as one");
  }
  if (!held.is_buffer && !IsFloatOrComplex(held.dtype)) {
    return Error(Reason::kTensorMismatch, "tensor ", Quoted(sent.name), " is ", NameOf(held.dtype),
                 " and cannot have a gradient: leave it out, or push it as a buffer");
  }
  return absl::OkStatus();
}

absl::Status CheckWriteFits(const TensorSpec& sent, const TensorSpec& held) {
  if (sent.dtype == held.dtype && sent.shape == held.shape && sent.part == held.part &&
      sent.is_buffer && sent.alias_of.empty()) {
    return absl::OkStatus();
  }
  return Error(Reason::kTensorMismatch, "tensor ", Quoted(sent.name), " was sent as ",
               FormatType(sent), ": send it as ", FormatType(held),
               ", with its own bytes and with is_buffer set");
}

absl::StatusOr<std::vector<uint32_t>> MatchToModel(const Layout& sent, const Layout& model) {
  std::vector<uint32_t> places;
  places.reserve(sent.size());
  std::vector<bool> taken(model.size());
  for (const Layout::Entry& entry : sent) {
    if (sent.HoldsIndices(places.size())) {
      places.push_back(Contribution::kNowhere);
      continue;
    }
    const std::string& name = entry.spec.name;
    const bool is_write = IsWrite(entry.spec, model);
    const std::optional<uint32_t> index =
        model.Find(std::string_view(name).substr(is_write ? kValuePrefix.size() : 0));
    if (!index) {
      return Error(Reason::kTensorMismatch, "the model has no tensor ", Quoted(name), ", sent as ",
                   FormatType(entry.spec), model.SuggestName(name),
                   ". Leave it out, or push a model that has it");
    }
    const uint32_t owner = model[*index].owner;
    if (is_write) {
      GW_RETURN_IF_ERROR(CheckWriteFits(entry.spec, model[*index].spec));
      places.push_back(owner);
      continue;
    }
    GW_RETURN_IF_ERROR(CheckReducible(entry.spec));
    GW_RETURN_IF_ERROR(CheckFits(DenseSpec(entry.spec), model[*index].spec));
    if (entry.is_alias() && places[entry.owner] != owner) {
      return Error(Reason::kTensorMismatch, "tensor ", Quoted(name), " was sent as an alias of ",
                   Quoted(entry.spec.alias_of),
                   " but is not tied to it in the model: send it with its own bytes");
    }
    if (!entry.is_alias() && taken[owner]) {
      return Error(Reason::kTensorMismatch, "tensor ", Quoted(name),
                   " is tied to another that was sent too: send one gradient for the two");
    }
    taken[owner] = true;
    places.push_back(owner);
  }
  return places;
}

}  // namespace

absl::StatusOr<std::shared_ptr<const LayoutMatcher::Match>> LayoutMatcher::Find(
    const std::shared_ptr<const Layout>& sent, const std::shared_ptr<const Layout>& model) {
  std::shared_ptr<const Match> match = last();
  if (match && match->sent == sent && match->model.lock() == model) return match;
  GW_ASSIGN_OR_RETURN(std::vector<uint32_t> places, MatchToModel(*sent, *model));
  const bool has_writes = std::ranges::any_of(
      *sent, [&](const Layout::Entry& entry) { return IsWrite(entry.spec, *model); });
  match = std::make_shared<Match>(Match{sent, model, std::move(places), has_writes});
  absl::MutexLock lock(mutex_);
  last_ = match;
  return match;
}

std::shared_ptr<const Layout> LayoutMatcher::last_sent() const {
  const std::shared_ptr<const Match> match = last();
  return match ? match->sent : nullptr;
}

std::shared_ptr<const LayoutMatcher::Match> LayoutMatcher::last() const {
  absl::MutexLock lock(mutex_);
  return last_;
}

}  // namespace gradwire::server
