// The few channels that hold much of a language model's activations.
//
// In int8 they would meet the rounding error of every weight in their block. So a forward product
// takes them out of both operands, and multiplies them in float32.
#pragma once

#include <cmath>
#include <numeric>

#include "decoder.h"

namespace snugfit::kernels {

class Outliers {
 public:
  // It has none unless `product` is a forward one in int8. It begins at `scratch`.
  Outliers(const Product& product, bool is_wanted, Word* scratch)
      : product_(product),
        depth_(product.weights.columns),
        count_(is_wanted ? std::min(kMaxCount, depth_ / 8) : 0),
        inputs_(reinterpret_cast<float*>(scratch)),
        weights_(inputs_ + round_up(product.tokens, 32) * count_),
        shares_(weights_ + round_up(product.weights.rows, 32) * count_) {}

  int64_t count() const { return count_; }
  float* inputs() const { return inputs_; }
  float* weights() const { return weights_; }

  int64_t scratch_words() const {
    return count_ ? round_up(shares_ + (kGroups + 1) * depth_ - inputs_, 16) : 0;
  }

  // Of what has been taken out.
  Product product() const {
    Product exact = product_;
    exact.precision = 0, exact.inputs = inputs_;
    exact.weights = float_matrix(weights_, product_.weights.rows, count_);
    return exact;
  }

  // Each token has the same vote, which it spreads by its channels' shares of its squared norm.
  void find(int64_t threads) {
    if (!count_) return;
    share(product_, threads, kGroups, [&](int64_t group, int64_t) {
      float* shares = shares_ + group * depth_;
      std::fill_n(shares, depth_, 0.0f);
      for (int64_t token = group; token < product_.tokens; token += kGroups) {
        const float* row = product_.inputs + token * depth_;
        const float factor = 1 / product_.set->dot(row, row, depth_);
        if (std::isnormal(factor)) product_.set->add_squares(row, depth_, factor, shares);
      }
    });
    for (int64_t group = 1; group < kGroups; ++group) {
      for (int64_t at = 0; at < depth_; ++at) shares_[at] += shares_[group * depth_ + at];
    }
    int32_t* order = reinterpret_cast<int32_t*>(shares_ + kGroups * depth_);
    std::iota(order, order + depth_, 0);
    std::partial_sort(order, order + count_, order + depth_, [&](int32_t a, int32_t b) {
      return shares_[a] != shares_[b] ? shares_[a] > shares_[b] : a < b;
    });
    std::sort(channels_, std::copy_n(order, count_, channels_));
  }

  // Moves those among the stage's channels, which begin at `first`, to rows of `count` values.
  void take(float* stage, int64_t rows, int64_t first, float* to) const {
    for (int64_t at = 0; at < count_; ++at) {
      const int64_t column = channels_[at] - first;
      for (int64_t row = 0; column >= 0 && column < kBlockDepth && row < rows; ++row) {
        to[row * count_ + at] = std::exchange(stage[row * kStageStride + column], 0.0f);
      }
    }
  }

 private:
  static constexpr int64_t kMaxCount = 32;
  static constexpr int64_t kGroups = 8;  // of tokens, whatever the number of threads

  const Product& product_;
  const int64_t depth_, count_;
  float *const inputs_, *const weights_, *const shares_;
  int32_t channels_[kMaxCount];
};

}  // namespace snugfit::kernels
