// Every field is checked before it is used, so no input makes this leave its buffers.
#include "chunk.h"
#include "dispatch.h"
#include "models.h"

namespace snugfit::codec {
namespace {

template <typename Word, typename Model>
bool decode_blocks(const Model& model, ByteReader& in, Word* words, size_t count) {
  std::vector<size_t> run_ends;  // in blocks: of a skipped run, of a coded one, and so on
  const size_t blocks = (count + kBlockWords - 1) / kBlockWords;
  for (size_t end = 0; end < blocks && in.ok();) {
    const size_t run = in.number(blocks - end);
    in.require(run > 0 || run_ends.empty());
    run_ends.push_back(end += run);
  }
  const Weights weights = Weights::read(in);
  if (!in.ok()) return false;

  StreamDecoder<Word> stream(weights, model.alphabet(), in);
  uint8_t contexts[kBlockWords];
  Word codes[kBlockWords];
  for (size_t run = 1; run < run_ends.size(); run += 2) {
    for (size_t block = run_ends[run - 1]; block < run_ends[run]; ++block) {
      Word* const first = words + block * kBlockWords;
      const size_t length = std::min(kBlockWords, count - block * kBlockWords);
      model.contexts(first, length, contexts);
      if (!stream.decode_block(contexts, codes, length)) return false;
      model.join(codes, length, first);
    }
  }
  return stream.is_finished();
}

template <typename Word>
bool decode_words(uint64_t coding, ByteReader& in, Word* words, size_t count) {
  if (coding == kValue) {
    const ValueModel<Word> model{unsigned(in.number(ValueModel<Word>::kMostDroppedBits))};
    return decode_blocks(model, in, words, count);
  }
  DeltaModel<Word> model{unsigned(in.number(kBits<Word> - 1)), nullptr};
  typename DeltaModel<Word>::Drift drift;
  if (coding == kDriftingDelta) {
    in.require(model.mantissa_bits >= model.kDriftBits);
    for (Word& units : drift) units = model.unzigzag(Word(in.number(Word(~Word{0}))));
    model.drift = &drift;
  }
  return decode_blocks(model, in, words, count);
}

}  // namespace

bool decode(const uint8_t* stored, size_t stored_bytes, void* chunk, size_t bytes,
            bool has_reference) {
  ByteReader in(stored, stored_bytes);
  const uint64_t coding = in.number(kDriftingDelta);
  if (!in.ok() || (has_reference && coding < kDelta)) return false;
  if (coding == kRaw) {
    if (in.rest_bytes() == bytes) memcpy(chunk, in.rest(), bytes);
    return in.rest_bytes() == bytes;
  }
  if (!has_reference) memset(chunk, 0, bytes);
  return with_word(in.number(8), [&](auto word) {
    using Word = decltype(word);
    return bytes % sizeof(Word) == 0 &&
           decode_words(coding, in, static_cast<Word*>(chunk), bytes / sizeof(Word));
  });
}

}  // namespace snugfit::codec
