// Cuts a product into tiles, and shares those among torch's threads.
//
// The inputs are packed once. Each task is then a strip of the result's columns: it decodes and
// packs a tile of weights that stays in the second-level cache, and runs every token over it. So a
// weight is decoded once, and the number of threads changes no bit.
#include <atomic>

#include "kernels.h"

namespace snugfit::kernels {
namespace {

constexpr int64_t kMinWidth = 32, kMaxWidth = 256;  // of a strip
constexpr int64_t kTileBytes = 256 * 1024;

// A row of decoded values. The extra line keeps the rows from sharing the cache's sets.
constexpr int64_t kStageStride = kBlockDepth + 16;

// So few tokens do not pay for packing. They are multiplied in float32.
constexpr int64_t kFewTokens = 4, kFewTokensDepth = 2048;

// A thread is worth waking for so many products.
constexpr int64_t kProductsPerThread = 1 << 18;

int64_t round_up(int64_t count, int64_t unit) { return (count + unit - 1) / unit * unit; }

// Reads parts of rows.
class Decoder {
 public:
  Decoder(const InstructionSet& set, const Matrix& matrix)
      : matrix_(matrix),
        encoding_(*set.find(matrix.encoding)),
        row_bytes_(bytes_of(matrix.columns)) {}

  int64_t block_values() const { return encoding_.block_values; }

  void decode(int64_t row, int64_t column, int64_t count, float* to) const {
    encoding_.decode(matrix_, address(row, bytes_of(column)), count, to);
  }

  // Fills `rows` by `columns` of the stage, with zeros past the matrix's edges. Meanwhile it
  // fetches the part that lies so many rows and columns further on.
  void stage(int64_t row, int64_t column, int64_t rows, int64_t columns, int64_t rows_ahead,
             int64_t columns_ahead, float* to) const {
    const int64_t count = std::min(columns, matrix_.columns - column);
    const int64_t offset = bytes_of(column), ahead = offset + bytes_of(columns_ahead);
    const int64_t bytes = bytes_of(count);
    for (const int64_t end = row + rows; row < end; ++row, to += kStageStride) {
      const int64_t filled = row < matrix_.rows ? count : 0;
      if (row + rows_ahead < matrix_.rows) {
        const uint8_t* next = address(row + rows_ahead, ahead);
        for (int64_t at = 0; at < bytes + 63; at += 64) __builtin_prefetch(next + at, 0, 2);
      }
      if (filled) encoding_.decode(matrix_, address(row, offset), count, to);
      std::fill(to + filled, to + columns, 0.0f);
    }
  }

 private:
  int64_t bytes_of(int64_t count) const {
    return count / encoding_.block_values * encoding_.block_bytes;
  }

  const uint8_t* address(int64_t row, int64_t offset) const {
    return matrix_.data + matrix_.stored_row(row) * row_bytes_ + offset;
  }

  const Matrix& matrix_;
  const Encoding& encoding_;
  const int64_t row_bytes_;
};

// Calls `work(task, thread)` for each task. Threads take them as they come free.
template <typename Work>
void share(const Product& product, int64_t threads, int64_t tasks, const Work& work) {
  std::atomic<int64_t> next{0};
  auto serve = [&](int64_t thread) {
    for (int64_t task; (task = next++) < tasks;) work(task, thread);
  };
  const auto call = [](int64_t thread, int64_t, void* context) {
    (*static_cast<decltype(serve)*>(context))(thread);
  };
  product.parallel_for(0, std::min(threads, tasks), 1, call, &serve);
}

class Multiplier {
 public:
  // With a `first`, it adds to the result of that, in the same strips and on the same threads.
  Multiplier(const Product& product, const Multiplier* first)
      : product_(product),
        arithmetic_(product.set->precisions[product.precision]),
        weights_(*product.set, product.weights),
        lanes_(product.set->lanes),
        depth_(product.is_transposed ? product.weights.rows : product.weights.columns),
        columns_(product.is_transposed ? product.weights.columns : product.weights.rows),
        has_few_tokens_(product.tokens <= kFewTokens && !product.is_transposed),
        accumulates_(first),
        scratch_(first ? first->scratch_ + first->scratch_words()
                       : reinterpret_cast<Word*>(product.scratch)) {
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

  int64_t scratch_words() const {
    return has_few_tokens_ ? 0 : threads_ * thread_words_ + input_panels() * input_stride_;
  }

  void run(const Multiplier* second) const {
    share(product_, threads_, has_few_tokens_ ? 0 : input_panels(), [&](int64_t at, int64_t thread) {
      pack_inputs(at, stage_of(thread));
      if (second) second->pack_inputs(at, second->stage_of(thread));
    });
    share(product_, threads_, round_up(columns_, width_) / width_, [&](int64_t at, int64_t thread) {
      make_strip(at, thread);
      if (second) second->make_strip(at, thread);
    });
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

  void pack_inputs(int64_t panel, float* stage) const {
    Matrix matrix{};
    matrix.encoding = kFloat32, matrix.rows = product_.tokens, matrix.columns = depth_;
    matrix.data = reinterpret_cast<const uint8_t*>(product_.inputs);
    pack_panel(Decoder(*product_.set, matrix), arithmetic_.pack_inputs, panel * lanes_, 0, depth_,
               stage, packed_inputs() + panel * input_stride_);
  }

  // From a row for each lane.
  void pack_panel(const Decoder& rows, Pack pack, int64_t row, int64_t start, int64_t stop,
                  float* stage, Word* to) const {
    for (int64_t at = start; at < stop; at += kBlockDepth) {
      const int depth = block_depth(stop - at);
      const bool is_last = at + kBlockDepth >= stop;
      rows.stage(row, at, lanes_, depth, is_last ? lanes_ : 0, is_last ? start - at : kBlockDepth,
                 stage);
      pack(stage, kStageStride, depth, to + panel_words(at - start));
    }
  }

  void pack_tile(int64_t column, int64_t width, int64_t start, int64_t stop, float* stage,
                 Word* to) const {
    if (!product_.is_transposed) {
      for (int64_t lane = 0; lane < width; lane += lanes_, to += weight_stride_) {
        pack_panel(weights_, arithmetic_.pack_rows, column + lane, start, stop, stage, to);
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
  Word* const scratch_;
  int64_t threads_, width_, tile_depth_, input_stride_, weight_stride_, stage_words_, thread_words_;
};

}  // namespace

int64_t scratch_bytes(const Product& product) {
  const Multiplier first(product, nullptr);
  const Product* second = product.low_rank;
  return 4 * (first.scratch_words() + (second ? Multiplier(*second, &first).scratch_words() : 0));
}

void multiply(const Product& product) {
  const Multiplier first(product, nullptr);
  if (!product.low_rank) return first.run(nullptr);
  const Multiplier second(*product.low_rank, &first);
  first.run(&second);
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
