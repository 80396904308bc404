// Copies a stack of matrices from column-major to row-major order, in squares that fit the L1 cache.
#include <cstring>

#include "cpu/loops/parallel.h"

namespace quantops::cpu::QUANTOPS_ISA {

void transpose(const Job& job, const producers::Transpose& transposed, const sinks::Store& sink,
               Runtime& runtime) {
  constexpr int64_t kSide = 32;
  const int64_t height = transposed.matrix_rows, across = ceil_div(job.cols, kSide);
  const int64_t per_matrix = ceil_div(height, kSide) * across;
  select(List<BF16, F32, UInt8>{}, job.dtype, [&]<class Type>(Type) {
    constexpr int kBytes = Type::kBits / 8;
    parallel_for(runtime, job.rows / height * per_matrix, kSide * kSide, [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) {
        const int64_t matrix = index / per_matrix, row = index % per_matrix / across * kSide;
        const int64_t col = index % across * kSide;
        const int64_t rows = at_most(kSide, height - row), cols = at_most(kSide, job.cols - col);
        char square[kSide][kSide * kBytes];
        for (int64_t j = 0; j < cols; ++j) {
          const char* column = transposed.columns.at<Type>(matrix * job.cols + col + j, row);
          for (int64_t i = 0; i < rows; ++i) std::memcpy(square[i] + j * kBytes, column + i * kBytes, kBytes);
        }
        for (int64_t i = 0; i < rows; ++i)
          std::memcpy(sink.output.at<Type>(matrix * height + row + i, col), square[i], cols * kBytes);
      }
    });
  });
}

}  // namespace quantops::cpu::QUANTOPS_ISA
