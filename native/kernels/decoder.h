// Reads parts of a matrix's rows as float32.
#pragma once

#include "kernels.h"

namespace snugfit::kernels {

// A row of decoded values. The extra line keeps the rows from sharing the cache's sets.
constexpr int64_t kStageStride = kBlockDepth + 16;

inline Matrix float_matrix(const float* values, int64_t rows, int64_t columns) {
  Matrix matrix{};
  matrix.encoding = kFloat32, matrix.rows = rows, matrix.columns = columns;
  matrix.data = reinterpret_cast<const uint8_t*>(values);
  return matrix;
}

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

  const Matrix matrix_;
  const Encoding& encoding_;
  const int64_t row_bytes_;
};

}  // namespace snugfit::kernels
