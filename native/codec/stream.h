// The entropy coder: tANS, with each symbol's raw bits in the same stream.
//
// The decoder reads forward, lowest bit first. ANS is last in, first out, so the encoder takes the
// words from the last to the first and writes backward.
#pragma once

#include <algorithm>

#include "tables.h"

namespace snugfit::codec {

// Words are transformed, skipped and bounds-checked a block at a time.
constexpr size_t kBlockWords = 64;
constexpr size_t kMostBlockBytes = kBlockWords * (kMostStateBits + 64) / 8 + 16;

// Word i uses state i % kLanes, so that neighbours do not wait for each other.
constexpr size_t kLanes = 4;

// A symbol stands for the codes from `base`, in a range that its raw bits span.
template <typename Word>
struct Alphabet {
  std::array<Word, kSymbols> base{};
  RawBits raw_bits{};
};

inline uint64_t low_bits(uint64_t value, unsigned bits) {
  return value & ((uint64_t{1} << bits) - 1);
}

class BackwardBits {
 public:
  explicit BackwardBits(uint8_t* end) : begin_(end) {}

  // At most 56 bits between two flushes.
  void put(uint64_t value, unsigned bits) {
    pending_ = pending_ << bits | low_bits(value, bits);
    count_ += bits;
  }

  // Also scribbles on the 8 bytes before `begin`.
  void flush() {
    const uint64_t top = pending_ << (-count_ & 63);
    memcpy(begin_ - 8, &top, 8);
    begin_ -= count_ / 8;
    count_ %= 8;
  }

  // The stream starts with zeros up to a one, which fill its first byte.
  void finish() {
    put(1, 1);
    put(0, -count_ % 8);
    flush();
  }

  uint8_t* begin() const { return begin_; }

 private:
  uint8_t* begin_;
  uint64_t pending_ = 0;
  unsigned count_ = 0;
};

// Writes the stream so that it ends at `end`. Returns its start, or null if `begin` is too near.
template <typename Word>
uint8_t* encode_stream(const uint16_t* keys, const Word* codes, size_t count,
                       const Weights& weights, const RawBits& raw_bits, const uint8_t* begin,
                       uint8_t* end) {
  const EncodingTable table(weights, raw_bits);
  const EncodingTable::Entry* const entries = table.entries.data();
  const uint16_t* const states = table.states.data();
  BackwardBits out(end);
  const auto put = [&](size_t index, uint32_t& state) {
    const EncodingTable::Entry& entry = entries[keys[index]];
    unsigned raw = entry.raw_bits;
    if constexpr (sizeof(Word) == 8) {
      out.put(codes[index] >> 32, std::max(raw, 32u) - 32);
      out.flush();
      raw = std::min(raw, 32u);
    }
    const unsigned bits = (state + static_cast<uint32_t>(entry.bits_bias)) >> 16;
    out.put(codes[index], raw);
    out.put(state, bits);
    state = states[entry.first + (state >> bits)];
  };
  const auto put_pair = [&](size_t index, uint32_t& first, uint32_t& second) {
    put(index + 1, second);
    if (sizeof(Word) > 2) out.flush();
    put(index, first);
    out.flush();
  };
  const auto has_room = [&] { return out.begin() - begin > ptrdiff_t{kMostBlockBytes}; };

  std::array<uint32_t, kLanes> lanes;
  lanes.fill(1u << weights.state_bits);
  if (!has_room()) return nullptr;
  for (; count % kLanes; out.flush()) --count, put(count, lanes[count % kLanes]);
  auto [a, b, c, d] = lanes;
  while (count) {
    if (!has_room()) return nullptr;
    for (const size_t stop = count - std::min(count, kBlockWords); count > stop; count -= kLanes) {
      put_pair(count - 2, c, d);
      put_pair(count - 4, a, b);
    }
  }
  if (!has_room()) return nullptr;
  for (uint32_t state : {d, c, b, a}) out.put(state, static_cast<unsigned>(weights.state_bits));
  out.finish();
  return out.begin();
}

// Safe on any bytes.
template <typename Word>
class StreamDecoder {
 public:
  StreamDecoder(const Weights& weights, const Alphabet<Word>& alphabet, const ByteReader& in)
      : table_(weights),
        alphabet_(alphabet),
        state_bits_(static_cast<unsigned>(weights.state_bits)),
        data_(in.rest()),
        bytes_(in.rest_bytes()) {
    make_block_readable();
    position_ = static_cast<size_t>(__builtin_ctz(data_[0] | 0x100u)) + 1;
    for (uint32_t& state : lanes_) {
      state = static_cast<uint32_t>(low_bits(peek(data_, position_), state_bits_));
      position_ += state_bits_;
    }
  }

  // Only the last block may be short. False if the stream has run out.
  bool decode_block(const uint8_t* contexts, Word* codes, size_t count) {
    if (position_ > 8 * bytes_) return false;
    make_block_readable();
    uint16_t tables[kBlockWords];
    for (size_t i = 0; i < count; ++i)
      tables[i] = static_cast<uint16_t>(contexts[i] << state_bits_);
    // Copies, which the compiler can keep in registers while it stores codes.
    const DecodingTable::Entry* const entries = table_.entries.data();
    const uint8_t* const data = data_;
    size_t position = position_;
    uint64_t window = 0;
    const auto get = [&](size_t index, uint32_t& state, bool refill) {
      const DecodingTable::Entry& entry = entries[tables[index] + state];
      const unsigned bits = entry.bits, raw = alphabet_.raw_bits[entry.symbol];
      if (refill || sizeof(Word) > 2) window = peek(data, position);  // it holds two short words
      state = entry.next + static_cast<uint32_t>(low_bits(window, bits));
      window >>= bits;
      if constexpr (sizeof(Word) == 8) {
        window = low_bits(window, 32) | peek(data, position + bits + std::min(raw, 32u)) << 32;
      }
      codes[index] = static_cast<Word>(alphabet_.base[entry.symbol] | low_bits(window, raw));
      window >>= raw;
      position += bits + raw;
    };
    auto [a, b, c, d] = lanes_;
    size_t index = 0;
    for (; index + kLanes <= count; index += kLanes) {
      get(index, a, true), get(index + 1, b, false);
      get(index + 2, c, true), get(index + 3, d, false);
    }
    lanes_ = {a, b, c, d};
    for (; index < count; ++index) get(index, lanes_[index % kLanes], true);
    position_ = position;
    return true;
  }

  // Whether the stream ends here, in the states that the encoder began with.
  bool is_finished() const { return position_ == 8 * bytes_ && lanes_ == decltype(lanes_){}; }

 private:
  static uint64_t peek(const uint8_t* data, size_t position) {
    uint64_t window;
    memcpy(&window, data + position / 8, 8);
    return window >> position % 8;
  }

  // Near its end, the stream is read from a copy with zeros after it.
  void make_block_readable() {
    const size_t rest_bytes = bytes_ - position_ / 8;
    if (rest_bytes >= kMostBlockBytes || data_ == tail_.data()) return;
    std::copy_n(data_ + position_ / 8, rest_bytes, tail_.data());
    data_ = tail_.data();
    bytes_ = rest_bytes;
    position_ %= 8;
  }

  const DecodingTable table_;
  const Alphabet<Word> alphabet_;
  const unsigned state_bits_;
  const uint8_t* data_;
  size_t bytes_, position_ = 0;
  std::array<uint32_t, kLanes> lanes_{};
  std::array<uint8_t, 2 * kMostBlockBytes> tail_{};
};

}  // namespace snugfit::codec
