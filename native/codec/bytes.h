// Reading and writing the byte fields of a chunk's header.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <vector>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the format is little-endian");

namespace snugfit::codec {

using Bytes = std::vector<uint8_t>;

// Seven bits to a byte, lowest first. The top bit says that more follow.
inline void put_number(Bytes& out, uint64_t number) {
  for (; number >= 0x80; number >>= 7) out.push_back(static_cast<uint8_t>(number | 0x80));
  out.push_back(static_cast<uint8_t>(number));
}

// Never reads past its end. After a failure it gives zeros, so `ok` may be checked late.
class ByteReader {
 public:
  ByteReader(const uint8_t* data, size_t bytes) : next_(data), end_(data + bytes) {}

  uint64_t number(uint64_t most) {
    uint64_t number = 0;
    for (int shift = 0; ok_ && shift < 64 && next_ < end_; shift += 7) {
      const uint8_t byte = *next_++;
      number |= uint64_t{byte & 0x7Fu} << shift;
      if (number > most) break;
      if (byte < 0x80) return number;
    }
    ok_ = false;
    return 0;
  }

  void require(bool condition) { ok_ &= condition; }
  bool ok() const { return ok_; }
  const uint8_t* rest() const { return next_; }
  size_t rest_bytes() const { return static_cast<size_t>(end_ - next_); }

 private:
  const uint8_t *next_, *end_;
  bool ok_ = true;
};

}  // namespace snugfit::codec
