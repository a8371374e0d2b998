#include "server/reduce/allreduce/row_results.h"

#include <algorithm>

#include "common/base/status_macros.h"
#include "gradwire/rows.h"
#include "server/reduce/sweep.h"

namespace gradwire::server {
namespace {

// Allocates the buffers of sparse results.
class RowMemory {
 public:
  RowMemory(BufferPool pool, std::shared_ptr<void> charge)
      : pool_(std::move(pool)), charge_(std::move(charge)) {}

  // The returned buffer also keeps `beside` alive.
  Buffer Allocate(uint64_t bytes, const Buffer& beside = nullptr) const {
    const Buffer memory = pool_.Allocate(bytes);
    return {memory.get(), [memory, beside, charge = charge_](std::byte* /*memory*/) {}};
  }

 private:
  BufferPool pool_;
  std::shared_ptr<void> charge_;
};

// The sum of one tensor's rows, and the reduction that turns it into the result's values.
struct RowResult {
  uint64_t count = 0;
  Buffer indices;
  Buffer values;
  Reduction reduction;
};

RowResult SumRows(const Layout::Entry& dense, std::span<const RowTerm> terms,
                  std::optional<double> divisor, const RowMemory& memory) {
  const std::vector<int64_t> indices = UnionOfIndices(terms);
  const uint64_t elements = indices.size() * terms.front().rows->width;
  const DataType dtype = dense.spec.dtype;
  const Buffer sums = memory.Allocate(elements * SizeOf(SumType(dtype)));
  RowResult result{
      indices.size(), memory.Allocate(indices.size() * sizeof(int64_t)),
      SumType(dtype) == dtype ? sums : memory.Allocate(elements * SizeOf(dtype), sums)};
  std::ranges::copy(std::as_bytes(std::span(indices)), result.indices.get());
  const double weight = AddRows(dense, terms, divisor.has_value(), {sums.get(), 0, indices});
  result.reduction = {.terms = {{sums.get(), {SumType(dtype)}, weight}},
                      .elements = elements,
                      .dtype = dtype,
                      .divisor = divisor};
  return result;
}

}  // namespace

absl::Status AddRowResults(Round& round, double total_weight, const BufferPool& pool,
                           const std::shared_ptr<void>& charge, Round::Work& work, Bundle& result) {
  const std::map<uint32_t, std::vector<RowTerm>> rows = round.GatherRows();
  if (rows.empty()) return absl::OkStatus();
  const RowMemory memory(pool, charge);
  const auto divisor = round.policy().sum ? std::nullopt : std::optional(total_weight);
  const auto layout = std::make_shared<Layout>();
  std::vector<Buffer> tensors;
  std::vector<uint32_t> moved_to;
  Round::Work joined;
  size_t next_dense = 0;
  for (uint32_t place = 0; place < result.layout->size(); ++place) {
    const Layout::Entry& entry = (*result.layout)[place];
    std::optional<Reduction> reduction;
    if (const auto found = rows.find(place); found != rows.end()) {
      RowResult sum;
      GW_RETURN_IF_ERROR(
          CatchAsStatus([&] { sum = SumRows(entry, found->second, divisor, memory); }));
      for (TensorSpec& spec : RowSpecs(entry.spec, sum.count, found->second.front().rows->width))
        GW_RETURN_IF_ERROR(layout->Add(std::move(spec)));
      tensors.insert(tensors.end(), {sum.indices, sum.values});
      reduction = std::move(sum.reduction);
    } else {
      GW_RETURN_IF_ERROR(layout->Add(entry.spec));
      tensors.push_back(result.tensors[place]);
      if (next_dense < work.places.size() && work.places[next_dense] == place)
        reduction = std::move(work.reductions[next_dense++]);
    }
    moved_to.push_back(layout->size() - 1);
    if (!reduction) continue;
    joined.places.push_back(moved_to.back());
    joined.reductions.push_back(*std::move(reduction));
  }
  for (Round::Seat& seat : round.seats()) {
    for (uint32_t& place : seat.contribution.places)
      place = place == Contribution::kNowhere ? place : moved_to[place];
  }
  work = std::move(joined);
  result = {layout, std::move(tensors)};
  return absl::OkStatus();
}

}  // namespace gradwire::server
