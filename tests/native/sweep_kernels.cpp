// Products of many shapes, in memory of exactly their size, for the sanitizers to watch.
#include <cstdio>
#include <random>
#include <vector>

#include "kernels/decoder.h"

using namespace snugfit::kernels;

static int32_t in_turn(int64_t begin, int64_t end, int64_t, void (*work)(int64_t, int64_t, void*),
                       void* context) {
  while (end-- > begin) work(end, end + 1, context);
  return 0;
}

int main() {
  std::minstd_rand random;
  const InstructionSet* sets[8];
  const int64_t set_count = list_portable(list_x86(sets)) - sets;
  const std::vector<float> table(2048 * 8);
  for (int round = 0; round < 600; ++round) {
    Product product{};
    product.set = sets[random() % set_count], product.parallel_for = in_turn;
    const Encoding& encoding = product.set->encodings[round % 27];
    const int64_t rows = 1 + random() % (round % 5 ? 70 : 1100), rank = 1 + random() % 20;
    const int64_t columns =
        round_up(1 + random() % (round % 7 ? 300 : 1100), encoding.block_values);
    product.threads = 1 + random() % 3, product.precision = random() % 3;
    product.is_transposed = random() % 2, product.tokens = 1 + random() % 20;
    const int64_t depth = product.is_transposed ? rows : columns, width = rows + columns - depth;

    std::vector<uint8_t> data(rows * columns / encoding.block_values * encoding.block_bytes);
    for (uint8_t& byte : data) byte = static_cast<uint8_t>(random());
    const std::vector<float> inputs(product.tokens * depth, 1), narrow(product.tokens * rank);
    const std::vector<float> up(rank * width), scales(round_up(rows * columns, 64) / 64);
    std::vector<float> result(product.tokens * width);
    const auto bytes = [](auto& values) { return reinterpret_cast<const uint8_t*>(values.data()); };
    product.weights = {encoding.number, rows,         columns,       0,      64, 0,
                       data.data(),     bytes(table), bytes(scales), nullptr};
    product.inputs = inputs.data(), product.result = result.data();

    Product second = product;
    second.precision = 0, second.inputs = narrow.data();
    second.weights = product.is_transposed ? float_matrix(up.data(), rank, width)
                                           : float_matrix(up.data(), width, rank);
    product.low_rank = &second;
    product.scratch = reinterpret_cast<char*>(result.data());
    std::vector<float> scratch(scratch_bytes(product) / 4);
    product.scratch = reinterpret_cast<char*>(scratch.data());
    multiply(product);
  }
  puts("passed");
}
