#include "common/codec/numbers.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

namespace gradwire {
namespace {

static_assert(std::endian::native == std::endian::little);

// One unaligned access of 8 bytes covers this many bits, wherever they start.
constexpr unsigned kBitsAtOnce = 56;

// How many numbers have each bit width.
using Widths = std::array<size_t, 65>;

constexpr uint64_t LowBits(uint64_t bits, unsigned count) {
  return bits & ((uint64_t{1} << count) - 1);
}

// A code is `zeros` zero bits, a one, and the number's low bits. A number that needs more than
// `order` bits leaves out its top bit, which the zeros imply.
constexpr unsigned PayloadBits(unsigned zeros, unsigned order) {
  return order + zeros - (zeros > 0 ? 1 : 0);
}
constexpr unsigned ZerosFor(unsigned width, unsigned order) {
  return std::max(width, order) - order;
}

// Raising the order by 1 costs a bit for each number that fitted before, and saves a bit for each
// that still does not fit.
unsigned BestOrder(const Widths& widths, size_t count) {
  unsigned order = 0;
  for (size_t fit = widths[0]; order < 63 && count - fit - widths[order + 1] > fit;)
    fit += widths[++order];
  return order;
}

// Writes bits from the lowest of each byte upward. It may touch 8 bytes beyond the last bit.
class BitWriter {
 public:
  explicit BitWriter(char* next) : next_(next) {}

  void Put(uint64_t bits, unsigned count) {
    pending_ |= bits << used_;
    used_ += count;
    std::memcpy(next_, &pending_, sizeof pending_);
    next_ += used_ / 8;
    pending_ >>= used_ / 8 * 8;
    used_ %= 8;
  }

  // Like Put, for the low `count` bits of any number.
  void PutLong(uint64_t bits, unsigned count) {
    Put(LowBits(bits, count / 2), count / 2);
    Put(LowBits(bits >> (count / 2), count - count / 2), count - count / 2);
  }

 private:
  char* next_;
  uint64_t pending_ = 0;
  unsigned used_ = 0;
};

// Returns at least kBitsAtOnce bits from bit `position` on. Those beyond the end are zero.
uint64_t BitsAt(std::span<const std::byte> bytes, size_t position) {
  uint64_t bits = 0;
  const size_t first = position / 8;
  if (first + sizeof bits <= bytes.size()) [[likely]] {
    std::memcpy(&bits, &bytes[first], sizeof bits);
  } else if (first < bytes.size()) {
    std::memcpy(&bits, &bytes[first], bytes.size() - first);
  }
  return bits >> (position % 8);
}

// Reads a code of any length. Returns the position after it, or 0 if it is not a number.
size_t ReadLongCode(std::span<const std::byte> bytes, size_t position, unsigned order,
                    uint64_t& number) {
  unsigned zeros = 0;
  while ((BitsAt(bytes, position++) & 1) == 0) {
    if (++zeros + order > 64) return 0;
  }
  const unsigned payload = PayloadBits(zeros, order);
  const unsigned low = payload / 2;
  number = LowBits(BitsAt(bytes, position), low) |
           LowBits(BitsAt(bytes, position + low), payload - low) << low |
           uint64_t{zeros > 0} << payload;
  return position + payload;
}

}  // namespace

void PackNumbers(std::span<const uint64_t> numbers, std::string& out) {
  Widths widths{};
  for (const uint64_t number : numbers) ++widths[std::bit_width(number)];
  const unsigned order = BestOrder(widths, numbers.size());
  size_t bits = 0;
  for (unsigned width = 0; width < widths.size(); ++width) {
    const unsigned zeros = ZerosFor(width, order);
    bits += widths[width] * (zeros + 1 + PayloadBits(zeros, order));
  }
  out.push_back(static_cast<char>(order));
  const size_t start = out.size();
  const size_t stop = start + (bits + 7) / 8;
  out.resize(stop + sizeof(uint64_t));
  BitWriter writer(&out[start]);
  for (const uint64_t number : numbers) {
    const unsigned zeros = ZerosFor(std::bit_width(number), order);
    const unsigned payload = PayloadBits(zeros, order);
    if (zeros + 1 + payload <= kBitsAtOnce) [[likely]] {
      writer.Put((LowBits(number, payload) << 1 | 1) << zeros, zeros + 1 + payload);
    } else {
      writer.PutLong(0, zeros);
      writer.Put(1, 1);
      writer.PutLong(number, payload);
    }
  }
  out.resize(stop);
}

bool UnpackNumbers(std::span<const std::byte>& in, std::span<uint64_t> numbers) {
  const std::span<const std::byte> bytes = in;
  if (bytes.empty() || std::to_integer<unsigned>(bytes[0]) > 63) return false;
  const auto order = std::to_integer<unsigned>(bytes[0]);
  size_t position = 8;
  for (uint64_t& number : numbers) {
    const uint64_t bits = BitsAt(bytes, position);
    const auto zeros = static_cast<unsigned>(std::countr_zero(bits | uint64_t{1} << kBitsAtOnce));
    const unsigned payload = PayloadBits(zeros, order);
    if (zeros + 1 + payload <= kBitsAtOnce) [[likely]] {
      number = LowBits(bits >> (zeros + 1), payload) | uint64_t{zeros > 0} << payload;
      position += zeros + 1 + payload;
    } else {
      position = ReadLongCode(bytes, position, order, number);
      if (position == 0) return false;
    }
  }
  const size_t size = (position + 7) / 8;
  if (size > bytes.size()) return false;
  in = bytes.subspan(size);
  return true;
}

}  // namespace gradwire
