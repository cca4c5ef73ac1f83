// Tries each coding on a sample of the chunk, and writes the cheapest.
#include <cmath>

#include "chunk.h"
#include "dispatch.h"
#include "models.h"

namespace snugfit::codec {
namespace {

// Fewer words than this do not repay several contexts' tables, or a table of drift.
constexpr size_t kLeastWordsForContexts = 4096, kLeastWordsForDrift = 16384;

// About so many blocks are sampled.
constexpr size_t kSampleBlocks = 128;

// A reference has to be read at every restore, so it must save at least this much.
constexpr double kLeastGainFromReference = 0.005;

template <typename Word>
class Encoder {
 public:
  explicit Encoder(Encoding& job)
      : job_(job),
        words_(static_cast<const Word*>(job.chunk)),
        count_(static_cast<size_t>(job.bytes) / sizeof(Word)),
        // An odd stride does not fall in step with rows.
        sample_stride_((count_ / kBlockWords / kSampleBlocks | 1) * kBlockWords) {}

  // False if that is no shorter than the chunk.
  bool write_cheapest() {
    const Word* reference = static_cast<const Word*>(job_.reference);
    const unsigned mantissa_bits = static_cast<unsigned>(job_.mantissa_bits);
    const ValueModel<Word> value{common_zero_bits()};
    DeltaModel<Word> delta{0, nullptr};

    const double value_bits = sample(value, nullptr);
    double delta_bits = mantissa_bits ? HUGE_VAL : sample(delta, nullptr);  // small integers
    const Word* old = nullptr;
    const auto consider = [&](const DeltaModel<Word>& model) {
      const double bits = sample(model, reference) * (1 + kLeastGainFromReference);
      if (bits < delta_bits) delta = model, delta_bits = bits, old = reference;
    };
    if (reference) consider({count_ >= kLeastWordsForContexts ? mantissa_bits : 0, nullptr});
    typename DeltaModel<Word>::Drift drift;
    if (reference && mantissa_bits > 16 && count_ >= kLeastWordsForDrift) {
      const DeltaModel<Word> drifting{mantissa_bits, &drift};
      learn(drifting, reference, drift);
      consider(drifting);
    }

    if (value_bits <= delta_bits) {
      return write(value, nullptr, {kValue, sizeof(Word), uint8_t(value.dropped_bits)});
    }
    Bytes header{delta.drift ? kDriftingDelta : kDelta, sizeof(Word), uint8_t(delta.mantissa_bits)};
    if (delta.drift) {
      for (Word units : drift) put_number(header, delta.zigzag(units));
    }
    return write(delta, old, std::move(header));
  }

 private:
  static constexpr Word kZeros[kBlockWords] = {};

  // Splits the block at `first` and returns its length, or 0 if it equals `old` and is skipped.
  template <typename Model>
  size_t split(const Model& model, const Word* old, size_t first, uint16_t* keys, Word* codes) {
    const size_t count = std::min(kBlockWords, count_ - first);
    const Word *words = words_ + first, *before = old ? old + first : kZeros;
    if (words[0] == before[0] && !memcmp(words, before, count * sizeof(Word))) return 0;
    model.split(words, before, count, keys, codes);
    return count;
  }

  // The bits that the whole chunk would take.
  template <typename Model>
  double sample(const Model& model, const Word* old) {
    Counts counts{};
    uint16_t keys[kBlockWords];
    Word codes[kBlockWords];
    for (size_t first = 0; first < count_; first += sample_stride_) {
      const size_t count = split(model, old, first, keys, codes);
      for (size_t i = 0; i < count; ++i) ++counts[keys[i]];
    }
    const Cost cost = estimate(counts, model.alphabet().raw_bits);
    double drift_bits = 0;
    if constexpr (std::is_same_v<Model, DeltaModel<Word>>) {
      if (model.drift) drift_bits = 24.0 * static_cast<double>(model.drift->size());
    }
    return cost.stream_bits * static_cast<double>(sample_stride_ / kBlockWords) + cost.table_bits +
           drift_bits;
  }

  // The median change for each mantissa, from other blocks than those that are sampled.
  void learn(const DeltaModel<Word>& model, const Word* old,
             typename DeltaModel<Word>::Drift& drift) const {
    constexpr size_t kVotes = 15;
    struct Poll {
      std::make_signed_t<Word> votes[kVotes] = {};
      size_t count = 0;
    };
    std::vector<Poll> polls(drift.size());
    const size_t offset = sample_stride_ / kBlockWords / 2 * kBlockWords;
    // Column by column, so that each poll hears from all over the chunk.
    for (size_t column = 0; column < kBlockWords / 2; ++column) {
      for (size_t i = offset + column; i < count_; i += sample_stride_) {
        Poll& poll = polls[model.drift_index(old[i])];
        if (old[i] && poll.count < kVotes) poll.votes[poll.count++] = Word(words_[i] - old[i]);
      }
    }
    for (size_t index = 0; index < drift.size(); ++index) {
      auto& [votes, count] = polls[index];
      std::nth_element(votes, votes + count / 2, votes + count);
      drift[index] = Word(votes[count / 2]);
    }
  }

  unsigned common_zero_bits() const {
    Word any = Word{1} << ValueModel<Word>::kMostDroppedBits;
    for (size_t first = 0; first < count_ && !(any & 1); first += 1024) {
      for (size_t i = first, stop = std::min(first + 1024, count_); i < stop; ++i) any |= words_[i];
    }
    return static_cast<unsigned>(__builtin_ctzll(any));
  }

  template <typename Model>
  bool write(const Model& model, const Word* old, Bytes header) {
    Word* const codes = static_cast<Word*>(job_.scratch);
    uint16_t* const keys = reinterpret_cast<uint16_t*>(codes + count_ + count_ % 2);
    size_t coded = 0, run = 0;
    bool skipping = true;  // runs of skipped and of coded blocks alternate
    for (size_t first = 0; first < count_; first += kBlockWords, ++run) {
      const size_t count = split(model, old, first, keys + coded, codes + coded);
      coded += count;
      if (skipping == (count == 0)) continue;
      put_number(header, run);
      skipping = !skipping, run = 0;
    }
    put_number(header, run);

    const Weights weights = Weights::from(tally(keys, coded), coded);
    weights.write(header);
    uint8_t* const end = job_.stored + job_.bytes + kSpareBytes;
    const uint8_t* stream =
        encode_stream(keys, codes, coded, weights, model.alphabet().raw_bits, job_.stored, end);
    if (!stream) return false;
    const size_t stream_bytes = static_cast<size_t>(end - stream);
    job_.stored_bytes = static_cast<int64_t>(header.size() + stream_bytes);
    if (job_.stored_bytes > job_.bytes) return false;
    memmove(job_.stored + header.size(), stream, stream_bytes);
    memcpy(job_.stored, header.data(), header.size());
    job_.uses_reference = old != nullptr;
    return true;
  }

  // In two halves, since one counter that is raised again and again makes the processor wait.
  static Counts tally(const uint16_t* keys, size_t count) {
    Counts even{}, odd{};
    for (size_t i = 0; i + 1 < count; i += 2) ++even[keys[i]], ++odd[keys[i + 1]];
    if (count % 2) ++even[keys[count - 1]];
    for (size_t key = 0; key < kKeys; ++key) even[key] += odd[key];
    return even;
  }

  Encoding& job_;
  const Word* const words_;
  const size_t count_, sample_stride_;
};

}  // namespace

void encode(Encoding& job) {
  const auto write = [&](auto word) { return Encoder<decltype(word)>(job).write_cheapest(); };
  if (with_word(static_cast<uint64_t>(job.word_bytes), write)) return;
  job.stored[0] = kRaw;
  memcpy(job.stored + 1, job.chunk, static_cast<size_t>(job.bytes));
  job.stored_bytes = job.bytes + 1;
  job.uses_reference = false;
}

}  // namespace snugfit::codec
