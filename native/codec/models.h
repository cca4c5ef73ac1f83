// The two ways to turn a word, and the word that stood there before, into a symbol and raw bits.
//
// Both are one-to-one on all bit patterns and use integers alone, so every machine decodes alike.
// Their loops are written for the compiler to vectorise.
#pragma once

#include <type_traits>

#include "stream.h"

namespace snugfit::codec {

template <typename Word>
constexpr unsigned kBits = 8 * sizeof(Word);

template <typename Word>
constexpr Word kSign = Word{1} << (kBits<Word> - 1);

// By value: a float's exponent is the symbol, and the rest is raw.
template <typename Word>
struct ValueModel {
  unsigned dropped_bits;  // low bits that are 0 in every word, as after a cast from bf16

  static constexpr unsigned kMostDroppedBits = kBits<Word> - 8;

  Alphabet<Word> alphabet() const {
    const unsigned raw = kMostDroppedBits - dropped_bits;
    Alphabet<Word> alphabet;
    alphabet.raw_bits[1] = static_cast<uint8_t>(raw + 1);  // symbol 0 is zero itself
    for (size_t symbol = 2; symbol < kSymbols; ++symbol) {
      alphabet.base[symbol] = static_cast<Word>(symbol << raw);
      alphabet.raw_bits[symbol] = static_cast<uint8_t>(raw);
    }
    return alphabet;
  }

  void split(const Word* __restrict words, const Word*, size_t count, uint16_t* __restrict keys,
             Word* __restrict codes) const {
    const unsigned dropped = dropped_bits, raw = kMostDroppedBits - dropped;
    for (size_t i = 0; i < count; ++i) {
      const Word code = Word(Word(words[i] << 1) >> dropped | words[i] >> (kBits<Word> - 1));
      codes[i] = code;
      keys[i] = static_cast<uint16_t>(std::max<Word>(code >> raw, std::min<Word>(code, 1)));
    }
  }

  void contexts(const Word*, size_t count, uint8_t* contexts) const { memset(contexts, 0, count); }

  void join(const Word* __restrict codes, size_t count, Word* __restrict words) const {
    const unsigned dropped = dropped_bits;
    for (size_t i = 0; i < count; ++i) {
      words[i] = Word(Word(codes[i] >> 1) << dropped | Word(codes[i] & 1) << (kBits<Word> - 1));
    }
  }
};

// By delta: the symbol is the size of the change in magnitude, to half a power of two, and whether
// the sign flipped. A given change is more units of a smaller float, so the old exponent is the
// context.
template <typename Word>
struct DeltaModel {
  using Signed = std::make_signed_t<Word>;

  // Scaling every value alike, as weight decay does, moves each by a number of units that depends
  // only on its mantissa. A table of that drift follows each step's rounding, under any schedule.
  static constexpr unsigned kDriftBits = 8;
  using Drift = std::array<Word, 1 << kDriftBits>;

  unsigned mantissa_bits;  // 0 for a single context
  const Drift* drift;      // may be null

  static Word zigzag(Word change) {
    return Word(Word(change << 1) ^ Word(Signed(change) >> (kBits<Word> - 1)));
  }
  static Word unzigzag(Word code) { return Word(code >> 1 ^ Word(0 - (code & 1))); }

  size_t drift_index(Word old) const {
    return low_bits(old >> (mantissa_bits - kDriftBits), kDriftBits);
  }

  Alphabet<Word> alphabet() const {
    Alphabet<Word> alphabet;
    for (unsigned size = 0; size < 2 * (kBits<Word> - 1); ++size) {
      const unsigned raw = std::max(size / 2, 1u) - 1;
      alphabet.base[size] = Word(Word(size - 2 * raw) << raw);
      alphabet.base[size + kFlipped] = alphabet.base[size] | kSign<Word>;
      alphabet.raw_bits[size] = alphabet.raw_bits[size + kFlipped] = static_cast<uint8_t>(raw);
    }
    return alphabet;
  }

  void split(const Word* __restrict words, const Word* __restrict old, size_t count,
             uint16_t* __restrict keys, Word* __restrict codes) const {
    for (size_t i = 0; i < count; ++i) codes[i] = Word(words[i] - old[i]);
    const DeltaModel self = *this;
    for (size_t i = 0; self.drift && i < count; ++i) codes[i] -= self.drift_of(old[i]);
    for (size_t i = 0; i < count; ++i) {
      const Word change = Word(Signed(codes[i] << 1) >> 1);  // without the sign bit
      const unsigned flipped = codes[i] != change ? kFlipped : 0;
      codes[i] = zigzag(change);
      keys[i] = static_cast<uint16_t>(self.context(old[i]) << 8 | flipped | size_class(codes[i]));
    }
  }

  void contexts(const Word* __restrict old, size_t count, uint8_t* __restrict contexts) const {
    const DeltaModel self = *this;
    for (size_t i = 0; i < count; ++i) contexts[i] = static_cast<uint8_t>(self.context(old[i]));
  }

  // `words` holds the old words, and gets the new ones.
  void join(const Word* __restrict codes, size_t count, Word* __restrict words) const {
    const DeltaModel self = *this;
    for (size_t i = 0; self.drift && i < count; ++i) words[i] += self.drift_of(words[i]);
    for (size_t i = 0; i < count; ++i) {
      words[i] += Word(unzigzag(codes[i] & (kSign<Word> - 1)) ^ (codes[i] & kSign<Word>));
    }
  }

 private:
  static constexpr unsigned kFlipped = kSymbols / 2;

  Word drift_of(Word old) const { return (*drift)[drift_index(old)]; }

  unsigned context(Word old) const {
    return static_cast<unsigned>(old >> mantissa_bits) & (mantissa_bits ? kContexts - 1 : 0);
  }

  // 0 to 3 stand for themselves. Above, it is twice the top bit's place, plus the next bit.
  static unsigned size_class(Word code) {
    if constexpr (sizeof(Word) == 8) {
      const unsigned raw = 62 - static_cast<unsigned>(__builtin_clzll(code | 2));
      return 2 * raw + static_cast<unsigned>(code >> raw);
    } else {
      // Few vector units count bits, but all convert to float. Clearing the ninth bit from the
      // top keeps rounding from carrying into the first two.
      const int32_t whole = static_cast<int32_t>(code);
      const float converted = static_cast<float>(whole & ~(whole >> 8));
      int32_t bits;
      memcpy(&bits, &converted, sizeof bits);
      return static_cast<unsigned>(std::max((bits >> 22) - 254, 0) + (whole == 1));
    }
  }
};

}  // namespace snugfit::codec
