#include "tables.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace snugfit::codec {
namespace {

int floor_log2(size_t n) { return 63 - __builtin_clzll(n); }

// Scales counts to weights that add up to `size`. No symbol that occurs gets 0.
void scale(const uint32_t* counts, uint16_t* weights, int64_t size) {
  const int64_t total = std::accumulate(counts, counts + kSymbols, int64_t{0});
  std::vector<size_t> present;
  int64_t missing = size;
  for (size_t symbol = 0; symbol < kSymbols; ++symbol) {
    if (!counts[symbol]) continue;
    present.push_back(symbol);
    const int64_t rounded = (counts[symbol] * size + total / 2) / total;
    missing -= weights[symbol] = static_cast<uint16_t>(std::max<int64_t>(rounded, 1));
  }
  // One more unit of weight saves a symbol about count / weight bits, and one less costs as much.
  while (total && missing) {
    const int change = missing > 0 ? 1 : -1;
    const auto gain = [&](size_t symbol) {
      if (weights[symbol] + change == 0) return -HUGE_VAL;
      return change * (counts[symbol] / (weights[symbol] + change / 2.0));
    };
    const auto gains_less = [&](size_t a, size_t b) { return gain(a) < gain(b); };
    weights[*std::max_element(present.begin(), present.end(), gains_less)] += change;
    missing -= change;
  }
}

// Calls `visit(context, state, symbol, rank)` for each state in order. A symbol of weight w has w
// states, ranked from w to 2w - 1. A stride near the golden section spreads them evenly.
template <typename Visit>
void for_each_state(const Weights& weights, Visit visit) {
  const size_t size = size_t{1} << weights.state_bits, stride = (size * 40503 >> 16) | 1;
  std::vector<uint8_t> symbols(size);
  std::vector<uint16_t> ranks;
  for (size_t context = 0; context < kContexts; ++context) {
    const uint16_t* own = &weights.of[context * kSymbols];
    size_t placed = 0;
    for (size_t symbol = 0; symbol < kSymbols; ++symbol) {
      for (size_t i = 0; i < own[symbol]; ++i) {
        symbols[placed++ * stride & (size - 1)] = static_cast<uint8_t>(symbol);
      }
    }
    if (!placed) continue;
    ranks.assign(own, own + kSymbols);
    for (size_t state = 0; state < placed; ++state) {
      visit(context, state, symbols[state], ranks[symbols[state]]++);
    }
  }
}

}  // namespace

Cost estimate(const Counts& counts, const RawBits& raw_bits) {
  Cost cost{0, 0};
  for (size_t context = 0; context < kContexts; ++context) {
    const uint32_t* own = &counts[context * kSymbols];
    const double total = std::accumulate(own, own + kSymbols, uint32_t{0});
    for (size_t symbol = 0; total > 0 && symbol < kSymbols; ++symbol) {
      if (!own[symbol]) continue;
      cost.stream_bits += own[symbol] * (std::log2(total / own[symbol]) + raw_bits[symbol]);
      cost.table_bits += 16;
    }
  }
  return cost;
}

Weights Weights::from(const Counts& counts, size_t total) {
  Weights weights{std::clamp(floor_log2(total | 1) - 2, kLeastStateBits, kMostStateBits), {}};
  for (size_t first = 0; first < kKeys; first += kSymbols) {
    scale(&counts[first], &weights.of[first], int64_t{1} << weights.state_bits);
  }
  return weights;
}

// Only the keys that occur are listed, each by the number of keys left out before it.
void Weights::write(Bytes& out) const {
  put_number(out, static_cast<uint64_t>(state_bits));
  put_number(out, kKeys - static_cast<size_t>(std::count(of.begin(), of.end(), 0)));
  for (size_t key = 0, next = 0; key < kKeys; ++key) {
    if (!of[key]) continue;
    put_number(out, key - next);
    put_number(out, of[key]);
    next = key + 1;
  }
}

Weights Weights::read(ByteReader& in) {
  Weights weights{static_cast<int>(in.number(kMostStateBits)), {}};
  in.require(weights.state_bits >= kLeastStateBits);
  const size_t size = size_t{1} << weights.state_bits;
  std::array<size_t, kContexts> totals{};
  for (size_t left = in.number(kKeys), key = 0; left; --left, ++key) {
    key += in.number(kKeys);
    in.require(key < kKeys);
    if (!in.ok()) break;
    totals[key / kSymbols] += weights.of[key] = static_cast<uint16_t>(in.number(size));
  }
  for (size_t total : totals) in.require(total == 0 || total == size);
  return weights;
}

EncodingTable::EncodingTable(const Weights& weights, const RawBits& raw_bits) : entries(kKeys) {
  const size_t size = size_t{1} << weights.state_bits;
  size_t used = size;  // so that no `first` is negative
  for (size_t key = 0; key < kKeys; ++key) {
    const int weight = weights.of[key];
    if (!weight) continue;
    const int max_bits = weights.state_bits - floor_log2(weights.of[key]);
    entries[key] = {(max_bits << 16) - (weight << max_bits),
                    static_cast<uint16_t>(used - weights.of[key]), raw_bits[key % kSymbols]};
    used += weights.of[key];
  }
  states.resize(used);
  for_each_state(weights, [&](size_t context, size_t state, uint8_t symbol, size_t rank) {
    states[entries[context * kSymbols + symbol].first + rank] = static_cast<uint16_t>(size + state);
  });
}

// A context that never occurs keeps entries of zeros, which are safe for a damaged stream to reach.
DecodingTable::DecodingTable(const Weights& weights) : entries(kContexts << weights.state_bits) {
  const size_t size = size_t{1} << weights.state_bits;
  for_each_state(weights, [&](size_t context, size_t state, uint8_t symbol, size_t rank) {
    const int bits = weights.state_bits - floor_log2(rank);
    entries[context * size + state] = {static_cast<uint16_t>((rank << bits) - size),
                                       static_cast<uint8_t>(bits), symbol};
  });
}

}  // namespace snugfit::codec
