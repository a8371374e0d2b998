#include "common/codec/delta_stream.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "common/codec/indices.h"
#include "common/codec/numbers.h"
#include "gradwire/error.h"

namespace gradwire {
namespace {

// A list of numbers starts with a lower byte than this, so a higher one can state a group's shift.
constexpr unsigned kShiftByte = 64;

}  // namespace

std::string DeltaWriter::Finish(uint64_t checksum) && {
  if (waiting_ > 0) Flush();
  const std::array<uint64_t, 2> header = {checksum, written_};
  std::memcpy(bytes_.data(), header.data(), kDeltaHeaderBytes);
  return std::move(bytes_);
}

void DeltaWriter::Flush() {
  PackIndices(std::span(indices_).first(waiting_), next_index_, bytes_);
  // The differences -1, 1, -2, 2... become the numbers 0, 1, 2, 3...
  const std::span<uint64_t> numbers = std::span(differences_).first(waiting_);
  const int sign_bit = std::bit_width(mask_) - 1;
  uint64_t bits = 0;
  for (const uint64_t each : numbers) bits |= each;
  const int shift = std::countr_zero(bits);
  if (shift > 0) bytes_.push_back(static_cast<char>(kShiftByte + shift));
  for (uint64_t& each : numbers) each = (((each << 1 ^ -(each >> sign_bit)) & mask_) >> shift) - 1;
  PackNumbers(numbers, bytes_);
  next_index_ = indices_[waiting_ - 1] + 1;
  written_ += std::exchange(waiting_, 0);
}

DeltaReader::DeltaReader(DataType dtype, uint64_t tensor_bytes, std::span<const std::byte> delta)
    : mask_(UINT64_MAX >> (64 - 8 * WordBytes(dtype))), words_(tensor_bytes / WordBytes(dtype)) {
  if (delta.size() < kDeltaHeaderBytes) {
    Fail("is too short for a checksum and a count");
    return;
  }
  std::array<uint64_t, 2> header{};
  std::memcpy(header.data(), delta.data(), kDeltaHeaderBytes);
  const auto [checksum, count] = header;
  rest_ = delta.subspan(kDeltaHeaderBytes);
  // A change takes at least 2 bits.
  if (count > words_ || count > 4 * rest_.size()) {
    Fail(absl::StrCat("has a count of ", count, ", which is more than it or its tensor can hold"));
    return;
  }
  checksum_ = checksum;
  count_ = count;
  if (count == 0 && !rest_.empty()) Fail("has more bytes than its count of changes needs");
}

bool DeltaReader::ReadGroup() {
  if (!status_.ok() || unpacked_ == count_) return false;
  const uint64_t first = size_ == 0 ? 0 : indices_[size_ - 1] + 1;
  const size_t size = std::min<uint64_t>(kChangesInGroup, count_ - unpacked_);
  if (!UnpackIndices(rest_, first, words_, std::span(indices_).first(size)))
    return Fail("has an index beyond its tensor, or fewer indices than its count");
  const std::span<uint64_t> numbers = std::span(differences_).first(size);
  unsigned shift = 0;
  if (!rest_.empty() && std::to_integer<unsigned>(rest_[0]) / kShiftByte == 1) {
    shift = std::to_integer<unsigned>(rest_[0]) - kShiftByte;
    rest_ = rest_.subspan(1);
  }
  if (!UnpackNumbers(rest_, numbers)) return Fail("has fewer differences than its count");
  if (std::ranges::max(numbers) >= mask_ >> shift)
    return Fail("has a difference too large for its type");
  for (uint64_t& each : numbers) each = ((each + 1) >> 1 ^ -((each + 1) & 1)) << shift;
  unpacked_ += size;
  if (unpacked_ == count_ && !rest_.empty())
    return Fail("has more bytes than its count of changes needs");
  size_ = size;
  next_ = 0;
  return true;
}

bool DeltaReader::Fail(std::string_view fault) {
  status_ = MakeError(Reason::kInvalidTensor, fault);
  return false;
}

}  // namespace gradwire
