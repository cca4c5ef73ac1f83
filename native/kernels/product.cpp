// Cuts a product into tiles, and shares those among torch's threads.
//
// The inputs are packed once. Each task is then a strip of the result's columns: it decodes and
// packs a tile of weights that stays in the second-level cache, and runs every token over it. So a
// weight is decoded once, and the number of threads changes no bit.
#include <optional>

#include "outliers.h"

namespace snugfit::kernels {
namespace {

constexpr int64_t kMinWidth = 32, kMaxWidth = 256;  // of a strip
constexpr int64_t kTileBytes = 256 * 1024;

// So few tokens do not pay for packing. They are multiplied in float32.
constexpr int64_t kFewTokens = 4, kFewTokensDepth = 2048;

// A thread is worth waking for so many products.
constexpr int64_t kProductsPerThread = 1 << 18;

class Multiplier {
 public:
  // With a `first`, it adds to the result of that, in the same strips and on the same threads.
  Multiplier(const Product& product, const Multiplier* first, Word* scratch)
      : product_(product),
        arithmetic_(product.set->precisions[product.precision]),
        weights_(*product.set, product.weights),
        lanes_(product.set->lanes),
        depth_(product.is_transposed ? product.weights.rows : product.weights.columns),
        columns_(product.is_transposed ? product.weights.columns : product.weights.rows),
        has_few_tokens_(product.tokens <= kFewTokens && !product.is_transposed),
        accumulates_(first),
        outliers_(product, arithmetic_.header_vectors && !has_few_tokens_ && !product.is_transposed,
                  scratch),
        scratch_(scratch + outliers_.scratch_words()) {
    const int64_t worth = (product.tokens + 16) * depth_ * columns_ / kProductsPerThread;
    threads_ = first ? first->threads_ : std::clamp<int64_t>(worth, 1, product.threads);
    const int64_t unit = std::max(kMinWidth, product.is_transposed ? weights_.block_values() : 1);
    const int64_t strips = round_up(round_up(columns_, kMaxWidth) / kMaxWidth, threads_);
    width_ = first ? first->width_ : round_up(round_up(columns_, strips) / strips, unit);
    tile_depth_ = kTileBytes / (4 * kMaxWidth) * arithmetic_.values_per_word;
    input_stride_ = panel_words(depth_);
    weight_stride_ = panel_words(std::min(depth_, tile_depth_)) + 16;
    stage_words_ = kStageStride * (product.is_transposed ? block_depth(depth_) : lanes_);
    thread_words_ = stage_words_ + width_ / lanes_ * weight_stride_;
  }

  const Outliers& outliers() const { return outliers_; }

  Word* scratch_end() const {
    return has_few_tokens_ ? scratch_ : packed_inputs() + input_panels() * input_stride_;
  }

  void run(const std::optional<Multiplier> (&others)[2]) {
    outliers_.find(threads_);
    const auto each = [&](int64_t tasks, auto work) {
      share(product_, threads_, tasks, [&](int64_t task, int64_t thread) {
        (this->*work)(task, thread);
        for (const auto& other : others) {
          if (other) (*other.*work)(task, thread);
        }
      });
    };
    each(has_few_tokens_ ? 0 : input_panels(), &Multiplier::pack_inputs);
    each(round_up(columns_, width_) / width_, &Multiplier::make_strip);
  }

 private:
  void make_strip(int64_t strip, int64_t thread) const {
    has_few_tokens_ ? dot_strip(strip) : multiply_strip(strip, stage_of(thread));
  }

  int64_t input_panels() const { return round_up(product_.tokens, lanes_) / lanes_; }

  float* stage_of(int64_t thread) const {
    return reinterpret_cast<float*>(scratch_ + thread * thread_words_);
  }

  Word* packed_inputs() const { return scratch_ + threads_ * thread_words_; }

  // Of the next block, with its padding. A rotation needs a power of two.
  int block_depth(int64_t left) const {
    int depth = static_cast<int>(round_up(std::min<int64_t>(left, kBlockDepth), 16));
    while (arithmetic_.header_vectors && depth & (depth - 1)) depth += 16;
    return depth;
  }

  int64_t padded(int64_t depth) const {
    return depth - depth % kBlockDepth + block_depth(depth % kBlockDepth);
  }

  int64_t panel_words(int64_t depth) const {
    const int64_t blocks = round_up(depth, kBlockDepth) / kBlockDepth;
    return lanes_ *
           (blocks * arithmetic_.header_vectors + padded(depth) / arithmetic_.values_per_word);
  }

  void pack_inputs(int64_t panel, int64_t thread) const {
    const Decoder inputs(*product_.set, float_matrix(product_.inputs, product_.tokens, depth_));
    pack_panel(inputs, arithmetic_.pack_inputs, panel * lanes_, 0, depth_, stage_of(thread),
               outliers_.inputs(), packed_inputs() + panel * input_stride_);
  }

  // From a row for each lane.
  void pack_panel(const Decoder& rows, Pack pack, int64_t row, int64_t start, int64_t stop,
                  float* stage, float* outliers, Word* to) const {
    for (int64_t at = start; at < stop; at += kBlockDepth) {
      const int depth = block_depth(stop - at);
      const bool is_last = at + kBlockDepth >= stop;
      rows.stage(row, at, lanes_, depth, is_last ? lanes_ : 0, is_last ? start - at : kBlockDepth,
                 stage);
      outliers_.take(stage, lanes_, at, outliers + row * outliers_.count());
      pack(stage, kStageStride, depth, to + panel_words(at - start));
    }
  }

  void pack_tile(int64_t column, int64_t width, int64_t start, int64_t stop, float* stage,
                 Word* to) const {
    if (!product_.is_transposed) {
      for (int64_t lane = 0; lane < width; lane += lanes_, to += weight_stride_) {
        pack_panel(weights_, arithmetic_.pack_rows, column + lane, start, stop, stage,
                   outliers_.weights(), to);
      }
      return;
    }
    for (int64_t at = start; at < stop; at += kBlockDepth) {
      const int depth = block_depth(stop - at);
      weights_.stage(at, column, depth, width, 16, 0, stage);
      for (int64_t lane = 0; lane < width; lane += lanes_) {
        arithmetic_.pack_columns(stage + lane, kStageStride, depth,
                                 to + lane / lanes_ * weight_stride_ + panel_words(at - start));
      }
    }
  }

  void multiply_strip(int64_t strip, float* stage) const {
    const int64_t column = strip * width_, columns = std::min(width_, columns_ - column);
    Word* packed = reinterpret_cast<Word*>(stage + stage_words_);
    for (int64_t start = 0; start < depth_; start += tile_depth_) {
      const int64_t stop = std::min(depth_, start + tile_depth_);
      pack_tile(column, round_up(columns, kMinWidth), start, stop, stage, packed);
      arithmetic_.multiply({packed_inputs() + panel_words(start), packed, input_stride_,
                            weight_stride_, product_.tokens, columns, padded(stop - start),
                            product_.result + column, columns_, start || accumulates_});
    }
  }

  void dot_strip(int64_t strip) const {
    alignas(64) float values[kFewTokensDepth];
    for (int64_t row = strip * width_; row < std::min(columns_, (strip + 1) * width_); ++row) {
      for (int64_t start = 0; start < depth_; start += kFewTokensDepth) {
        const int64_t count = std::min(kFewTokensDepth, depth_ - start);
        weights_.decode(row, start, count, values);
        for (int64_t token = 0; token < product_.tokens; ++token) {
          float& sum = product_.result[token * columns_ + row];
          const float* inputs = product_.inputs + token * depth_ + start;
          sum = (start || accumulates_ ? sum : 0) + product_.set->dot(values, inputs, count);
        }
      }
    }
  }

  const Product& product_;
  const Arithmetic& arithmetic_;
  const Decoder weights_;
  const int64_t lanes_, depth_, columns_;
  const bool has_few_tokens_, accumulates_;
  Outliers outliers_;
  Word* const scratch_;
  int64_t threads_, width_, tile_depth_, input_stride_, weight_stride_, stage_words_, thread_words_;
};

// A product, and those that are added to it: its outliers' and its adapter's.
struct Sum {
  explicit Sum(const Product& product)
      : first(product, nullptr, reinterpret_cast<Word*>(product.scratch)),
        exact(first.outliers().product()),
        scratch_end(first.scratch_end()) {
    if (first.outliers().count()) {
      scratch_end = others[0].emplace(exact, &first, scratch_end).scratch_end();
    }
    if (product.low_rank) {
      scratch_end = others[1].emplace(*product.low_rank, &first, scratch_end).scratch_end();
    }
  }

  Multiplier first;
  const Product exact;
  Word* scratch_end;
  std::optional<Multiplier> others[2];
};

}  // namespace

int64_t scratch_bytes(const Product& product) {
  return reinterpret_cast<char*>(Sum(product).scratch_end) - product.scratch;
}

void multiply(const Product& product) {
  Sum sum(product);
  sum.first.run(sum.others);
}

void decode(const Product& product) {
  const Decoder decoder(*product.set, product.weights);
  const int64_t rows = product.weights.rows, columns = product.weights.columns;
  const int64_t together = kProductsPerThread / columns + 1;
  share(product, product.threads, round_up(rows, together) / together, [&](int64_t task, int64_t) {
    for (int64_t row = task * together; row < std::min(rows, (task + 1) * together); ++row) {
      decoder.decode(row, 0, columns, product.result + row * columns);
    }
  });
}

}  // namespace snugfit::kernels
