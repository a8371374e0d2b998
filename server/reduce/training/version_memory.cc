#include "server/reduce/training/version_memory.h"

#include <cstddef>
#include <cstring>

namespace gradwire::server {
namespace {

// Tensors below this size cost more to allocate than to copy, so each version keeps them in one
// block. Every step moves all of them, stepped or not, so that no tensor keeps an old block alive.
constexpr uint64_t kSmallestSeparate = 1024;

// Returns the room that the tensor takes in its version's block, or 0 if it is not in the block.
uint64_t BytesInBlock(const Plan& plan, uint32_t place) {
  constexpr uint64_t kAlignment = alignof(std::max_align_t);
  const uint64_t bytes = (*plan.layout)[place].plain_bytes();
  if (bytes >= kSmallestSeparate || !plan.Changes(place)) return 0;
  return (bytes + kAlignment - 1) / kAlignment * kAlignment;
}

// Returns the tensors of `current`, with the small ones copied into `block`.
std::vector<Buffer> MoveSmallTensors(const Plan& plan, const Bundle& current, const Buffer& block) {
  std::vector<Buffer> tensors;
  tensors.reserve(current.tensors.size());
  std::byte* next = block.get();
  for (uint32_t place = 0; place < current.tensors.size(); ++place) {
    const uint64_t room = BytesInBlock(plan, place);
    tensors.push_back(room > 0 ? Buffer(block, next) : current.tensors[place]);
    if (room > 0)
      std::memcpy(next, current.tensors[place].get(), (*plan.layout)[place].plain_bytes());
    next += room;
  }
  return tensors;
}

}  // namespace

VersionMemory::VersionMemory(const Plan& plan, Round::Work& work, Round::Work& writes)
    : plan_(plan), work_(work), writes_(writes) {
  const auto bytes_outside_block = [&](uint32_t place) {
    return BytesInBlock(plan, place) > 0 ? 0 : (*plan.layout)[place].plain_bytes();
  };
  for (uint32_t place = 0; place < plan.layout->size(); ++place)
    block_bytes_ += BytesInBlock(plan, place);
  bytes_ = block_bytes_;
  for (const uint32_t place : writes.places) bytes_ += bytes_outside_block(place);
  for (const uint32_t place : work.places)
    bytes_ += IsWritten(place) ? 0 : bytes_outside_block(place);
}

std::vector<Buffer> VersionMemory::Allocate(const Bundle& current, Reservation& reservation,
                                            const BufferPool& pool) const {
  std::vector<Buffer> tensors =
      MoveSmallTensors(plan_, current, reservation.Allocate(block_bytes_));
  // A tensor that already has new memory, in the block or for its write, is changed in place.
  const auto set_memory = [&](Reduction& reduction, uint32_t place, bool is_written) {
    reduction.current = tensors[place].get();
    if (!is_written && BytesInBlock(plan_, place) == 0)
      tensors[place] = reservation.Allocate((*plan_.layout)[place].plain_bytes(), pool);
    reduction.output = tensors[place].get();
  };
  for (size_t i = 0; i < writes_.places.size(); ++i)
    set_memory(writes_.reductions[i], writes_.places[i], /*is_written=*/false);
  for (size_t i = 0; i < work_.places.size(); ++i)
    set_memory(work_.reductions[i], work_.places[i], IsWritten(work_.places[i]));
  return tensors;
}

}  // namespace gradwire::server
