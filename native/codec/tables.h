// How likely each symbol is in each context, and the tANS tables that follow from that.
#pragma once

#include <array>

#include "bytes.h"

namespace snugfit::codec {

constexpr size_t kSymbols = 256, kContexts = 16, kKeys = kContexts * kSymbols;
constexpr int kLeastStateBits = 8, kMostStateBits = 11;

// A key is `context * kSymbols + symbol`.
using Counts = std::array<uint32_t, kKeys>;

// How many uncoded bits follow each symbol.
using RawBits = std::array<uint8_t, kSymbols>;

// What symbols with these counts would take, in bits.
struct Cost {
  double stream_bits, table_bits;
};
Cost estimate(const Counts& counts, const RawBits& raw_bits);

// The weights of each context add up to `1 << state_bits`, or to 0 if it never occurs.
struct Weights {
  int state_bits;
  std::array<uint16_t, kKeys> of;

  static Weights from(const Counts& counts, size_t total);
  static Weights read(ByteReader& in);
  void write(Bytes& out) const;
};

// An encoder's state lies in [size, 2 * size), where size is `1 << state_bits`.
struct EncodingTable {
  struct Entry {
    int32_t bits_bias;  // (state + bits_bias) >> 16 bits of the state go out
    uint16_t first;     // the new state is `states[first + what is left of the old]`
    uint8_t raw_bits;
  };
  EncodingTable(const Weights& weights, const RawBits& raw_bits);

  std::vector<Entry> entries;  // by key
  std::vector<uint16_t> states;
};

// A decoder's state is the encoder's less the size.
struct DecodingTable {
  struct Entry {
    uint16_t next;  // the new state is this plus `bits` bits of the stream
    uint8_t bits, symbol;
  };
  explicit DecodingTable(const Weights& weights);

  std::vector<Entry> entries;  // by `context << state_bits | state`
};

}  // namespace snugfit::codec
