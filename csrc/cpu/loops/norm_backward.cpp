// The norms' backward pass. Its bytes depend neither on the instruction set nor on the number of threads.
//
// With n the normalized row and t = gradient * weight / deviation, the row's gradient is
// t - n * mean(t * n) - mean(t), where only a layer norm has the last term.
#include <algorithm>
#include <array>

#include "cpu/loops/convert.h"
#include "cpu/loops/parallel.h"
#include "cpu/loops/vectors.h"

namespace quantops::cpu::QUANTOPS_ISA {
namespace {

// Enough parts for any pool of threads, and more of them where they are small.
constexpr int64_t kEnoughParts = 64, kValuesOfSmallParts = 1 << 16;
// For each gradient that a part sums. This keeps the partial sums to a small share of the input's size.
constexpr int64_t kLeastRowsPerPart = 16;

template <int Count>
using Terms = std::array<Floats, Count>;

// Adds the upper half of a vector to the lower, until one lane is left.
template <int Lanes>
QUANTOPS_INLINE float sum_of_lanes(const auto& vector) {
  if constexpr (Lanes == 2) {
    return vector[0] + vector[1];
  } else {
    using Half [[gnu::vector_size(2 * Lanes)]] = float;
    Half low, high;
    std::memcpy(&low, &vector, sizeof low);
    std::memcpy(&high, reinterpret_cast<const char*>(&vector) + sizeof low, sizeof high);
    return sum_of_lanes<Lanes / 2>(low + high);
  }
}

// The sums of terms(index, lanes) over a row. Each block has 32 running sums, whatever a vector's width.
template <int Count, class Function>
[[gnu::flatten]] std::array<double, Count> sums_of(int64_t cols, Function terms) {
  constexpr int kSums = 32, kVectors = kSums / kLanes;
  std::array<double, Count> totals = {};
  for (int64_t col = 0; col < cols;) {
    Floats sums[Count][kVectors] = {};
    const int64_t end = at_most(col + kBlock, cols);
    const auto add = [&](int vector, auto lanes) {
      const Terms<Count> found = terms(col + vector * kLanes, lanes);
      for (int k = 0; k < Count; ++k) {
        sums[k][vector] += lanes == kLanes ? found[k] : from_lanes<Floats>([&](int lane) {
          return lane < lanes ? found[k][lane] : 0.0f;
        });
      }
    };
    for (; col + kSums <= end; col += kSums) {
#pragma GCC unroll 8
      for (int vector = 0; vector < kVectors; ++vector) add(vector, kWhole);
    }
    if (col < end) for_each_vector(end - col, [&](int64_t i, auto lanes) { add(i / kLanes, lanes); });
    col = end;
    for (int k = 0; k < Count; ++k) {
      for (int half = kVectors / 2; half > 0; half /= 2) {
        for (int i = 0; i < half; ++i) sums[k][i] += sums[k][i + half];
      }
      totals[k] += sum_of_lanes<kLanes>(sums[k][0]);
    }
  }
  return totals;
}

// What the rows of one part share.
struct Part {
  const float* weights;  // with their offset, or ones
  float *to_weight, *to_bias;
};

struct Statistics {
  float mean = 0, inverse = 0;  // of the deviation
  float along = 0, shift = 0;   // mean(t * n) and mean(t)
};

// The steps of one row, in order. Each reads the row again.
template <class Type, class Sum, bool Adds>
class Row {
 public:
  Row(const NormBackward& pass, int64_t row)
      : pass_(pass),
        row_(row),
        x_(in<Type>(pass.x)),
        gradient_(in<Type>(pass.gradient)),
        residual_(in<Sum>(pass.residual)) {}

  float mean() const {
    return sums_of<1>(pass_.cols, [this](int64_t i, auto lanes) { return Terms<1>{values(i, lanes)}; })[0] /
           pass_.cols;
  }

  float inverse_deviation(float mean, double share) const {
    const double squares = sums_of<1>(pass_.cols, [this, mean](int64_t i, auto lanes) {
      const Floats centred = values(i, lanes) - mean;
      return Terms<1>{centred * centred};
    })[0];
    // The second term makes NaN, and not zeros, of a row whose squares overflow.
    return 1 / __builtin_sqrt(squares * share + pass_.eps) + 0 * squares;
  }

  // Also adds the row to its part's sums. The gradient is scaled first, so that no term is much larger than
  // the result.
  void project(Statistics& found, float share, Part part) const {
    const auto sums = sums_of<2>(pass_.cols, [=, *this, known = found](int64_t i, auto lanes) {
      const Floats n = (values(i, lanes) - known.mean) * known.inverse, gradient = gradient_.read(i, lanes);
      if (part.to_weight != nullptr)
        save(part.to_weight + i, lanes, load(part.to_weight + i, lanes) + gradient * n);
      if (part.to_bias != nullptr) save(part.to_bias + i, lanes, load(part.to_bias + i, lanes) + gradient);
      const Floats term = gradient * known.inverse * load(part.weights + i, lanes) * share;
      return Terms<2>{term * n, term};
    });
    found.along = sums[0], found.shift = pass_.centers ? sums[1] : 0;
  }

  void store(Statistics known, const float* weights) const {
    const Stream<Type> to_x = in<Type>(pass_.to_x);
    const Stream<Sum> sum_gradient = in<Sum>(pass_.sum_gradient), to_residual = in<Sum>(pass_.to_residual);
    const bool passes = pass_.sum_gradient.data != nullptr, wants_x = pass_.to_x.data != nullptr,
               wants_residual = pass_.to_residual.data != nullptr;
    for_each_vector(pass_.cols, [=, *this](int64_t i, auto lanes) {
      const Floats n = (values(i, lanes) - known.mean) * known.inverse;
      Floats result =
          gradient_.read(i, lanes) * known.inverse * load(weights + i, lanes) - n * known.along - known.shift;
      if (Adds && passes) result += sum_gradient.read(i, lanes);
      if (!Adds || wants_x) to_x.write(i, lanes, result);
      if (Adds && wants_residual) to_residual.write(i, lanes, result);
    });
  }

 private:
  template <class Stored>
  QUANTOPS_INLINE Stream<Stored> in(const Rows& rows) const {
    return {rows.data != nullptr ? rows.at(row_) : nullptr, 0};
  }

  QUANTOPS_INLINE Floats values(int64_t i, auto lanes) const {
    if constexpr (Adds) return round_to<Sum>(x_.read(i, lanes) + residual_.read(i, lanes));
    return x_.read(i, lanes);
  }

  const NormBackward& pass_;
  int64_t row_;
  Stream<Type> x_, gradient_;
  Stream<Sum> residual_;
};

// Short rows take each step together, so that the processor overlaps the ends of their sums.
template <class Type, class Sum, bool Adds>
[[gnu::flatten]] void differentiate_rows(const NormBackward& pass, const Part& part, int64_t begin,
                                         int64_t end) {
  constexpr int64_t kMostTogether = 8;
  const int64_t together = clamp<int64_t>(kBlock / pass.cols, 1, kMostTogether);
  const double share = 1.0 / pass.cols;
  for (int64_t first = begin; first < end; first += together) {
    Statistics statistics[kMostTogether];
    const auto each = [&](auto step) {
      for (int64_t row = first; row < at_most(first + together, end); ++row)
        step(Row<Type, Sum, Adds>(pass, row), statistics[row - first]);
    };
    if (pass.centers) each([&](const auto& row, Statistics& found) { found.mean = row.mean(); });
    each([&](const auto& row, Statistics& found) {
      found.inverse = row.inverse_deviation(found.mean, share);
    });
    each([&](const auto& row, Statistics& found) { row.project(found, share, part); });
    if (pass.wants_rows()) each([&](const auto& row, Statistics& found) { row.store(found, part.weights); });
  }
}

using Loop = void (*)(const NormBackward&, const Part&, int64_t, int64_t);

Loop loop_for(const NormBackward& pass) {
  Loop loop = nullptr;
  select(FloatTypes{}, pass.dtype, [&]<class Type>(Type) {
    loop = !pass.adds()                  ? differentiate_rows<Type, Type, false>
           : pass.sum_dtype == Type::kId ? differentiate_rows<Type, Type, true>
                                         : differentiate_rows<Type, F32, true>;
  });
  return loop;
}

void add_parts(const float* sums, int64_t parts, int64_t cols, ColumnSums result, Runtime& runtime) {
  if (!result.is_wanted()) return;
  parallel_for(runtime, cols, parts, [&](int64_t begin, int64_t end) {
    for_each_block({0, begin, end}, [&](int64_t col, int64_t count) {
      double totals[kBlock];
      Block rounded;
      std::fill_n(totals, count, 0.0);
      for (int64_t part = 0; part < parts; ++part) {
        for (int64_t i = 0; i < count; ++i) totals[i] += sums[part * cols + col + i];
      }
      std::copy_n(totals, count, rounded);
      narrow(result.dtype, rounded, count, result.data, col);
    });
  });
}

}  // namespace

void backpropagate(const NormBackward& pass, Runtime& runtime) {
  const int64_t cols = pass.cols;
  auto* weights = static_cast<float*>(runtime.scratch(cols * sizeof(float)));
  widen(pass.weight, 0, 0, cols, weights);
  const float offset = pass.weight.is_present() ? pass.weight_offset : 1.0f;
  for (int64_t i = 0; i < cols; ++i) weights[i] += offset;

  const int count = pass.column_sums();
  const int64_t most_parts = at_least(kEnoughParts, kValuesOfSmallParts / cols);
  const int64_t part_rows = at_least(ceil_div(pass.rows, most_parts), count * kLeastRowsPerPart);
  const int64_t parts = ceil_div(pass.rows, part_rows);
  const PartialSums sums(pass, parts,
                         count == 0 ? nullptr : runtime.scratch(PartialSums::bytes(pass, parts)));
  const Loop loop = loop_for(pass);
  parallel_for(runtime, parts, part_rows * cols, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const auto cleared = [&](float* all) {
        return all != nullptr ? static_cast<float*>(std::memset(all + index * cols, 0, cols * sizeof(float)))
                              : nullptr;
      };
      const Part part = {weights, cleared(sums.of_weight), cleared(sums.of_bias)};
      loop(pass, part, index * part_rows, at_most((index + 1) * part_rows, pass.rows));
    }
  });
  add_parts(sums.of_weight, parts, cols, pass.to_weight, runtime);
  add_parts(sums.of_bias, parts, cols, pass.to_bias, runtime);
}

}  // namespace quantops::cpu::QUANTOPS_ISA
