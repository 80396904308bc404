// The GEMM for a few tokens, which are the rows of x. The weights are dequantized in registers.
//
// A step takes a register of a row's bytes, with a word of several codes on each lane. x is laid out to
// match, and a lane's scale multiplies the sum over its word.
#include <bit>
#include <utility>
#include <vector>

#include "cpu/bfloat16_products.h"
#include "cpu/loops/convert.h"
#include "cpu/loops/parallel.h"
#include "cpu/loops/vectors.h"

namespace quantops::cpu::QUANTOPS_ISA {
namespace {

constexpr int64_t kMostScratchBytes = 256'000'000;
constexpr int kTokensAtOnce = 4;
// Rows that stay in L2 while every token passes.
constexpr int64_t kRowsAtOnce = 32;
// Sums start afresh after this many steps, which keeps their rounding errors small.
constexpr int64_t kStepsInASum = 16;

// Beyond this, decoding and the framework's GEMM were measured to be faster.
int64_t largest_m(const Gemm& gemm) {
  const bool has_nibbles = bits_of(gemm.weights.element) == 4;
  if (gemm.dtype == DType::kBF16 && has_bfloat16_products()) return has_nibbles ? 8 : 4;
  return has_nibbles ? kLanes + 8 : kLanes;
}

// Only an index's lowest bits count.
QUANTOPS_INLINE Floats look_up(Floats table, Words indices) { return __builtin_shuffle(table, indices); }

// The lowest code of each word.
template <class Element>
QUANTOPS_INLINE Floats decode_lowest(Words words) {
  if constexpr (Element::kId == DType::kUInt4 && kLanes == 16) {
    return look_up(from_lanes<Floats>([](int lane) { return Element::decode(lane); }), words);
  } else if constexpr (Element::kId == DType::kE2M1 && kLanes >= 8) {
    constexpr float kValues[] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6, -0.0f, -0.5f, -1, -1.5f, -2, -3, -4, -6};
    const Floats values = look_up(load(kValues, kWhole), words);
    return kLanes == 16 ? values : Floats(Words(values) | words >> 3 << 31);
  }
  return from_lanes<Floats>(
      [&](int lane) { return Element::decode(words[lane] & ((1 << Element::kBits) - 1)); });
}

// The shift from a word's number to its group's, if there is one.
std::optional<int> group_shift(const QuantizedRows& weights, int64_t cols) {
  const auto size = static_cast<uint64_t>(weights.tiling.group_size(cols));
  const int word_shift = ceil_log2(32 / bits_of(weights.element));
  if (size == static_cast<uint64_t>(cols)) return 62;
  if (!std::has_single_bit(size) || ceil_log2(size) < word_shift) return std::nullopt;
  return ceil_log2(size) - word_shift;
}

template <class Element, bool HasZeroPoints>
class GemmLoop {
 public:
  GemmLoop(const Gemm& gemm, Runtime& runtime)
      : gemm_(gemm),
        weights_(gemm.weights),
        steps_(ceil_div(gemm.k, kStep)),
        group_shift_(*group_shift(weights_, gemm.k)),
        x_(static_cast<float*>(runtime.scratch(gemm.m * steps_ * kStep * sizeof(float)))) {
    parallel_for(runtime, gemm.m, gemm.k, [&](int64_t begin, int64_t end) {
      for (int64_t token = begin; token < end; ++token) arrange(token);
    });
  }

  void multiply_rows(int64_t begin, int64_t end) const {
    std::vector<float> scales(weights_.scales.groups + kLanes), offsets(HasZeroPoints ? scales.size() : 0);
    for (int64_t first = begin; first < end; first += kRowsAtOnce) {
      for (int64_t token = 0; token < gemm_.m; token += kTokensAtOnce) {
        for (int64_t row = first; row < at_most(first + kRowsAtOnce, end); ++row) {
          decode_scales(row, scales.data());
          if constexpr (HasZeroPoints) decode_zero_points(row, offsets.data());
          multiply_row<kTokensAtOnce>(row, scales.data(), offsets.data(), token);
        }
      }
    }
  }

 private:
  static constexpr int kCodes = kPerWord<Element>, kStep = kLanes * kCodes;

  void arrange(int64_t token) const {
    for (int64_t step = 0; step < steps_; ++step) {
      float values[kStep] = {};
      widen(gemm_.dtype, gemm_.x.at<F32>(token, 0), step * kStep,
            at_most<int64_t>(kStep, gemm_.k - step * kStep), values);
      float* arranged = x_ + (token * steps_ + step) * kStep;
      for (int i = 0; i < kStep; ++i) arranged[i % kCodes * kLanes + i / kCodes] = values[i];
    }
  }

  // Without the global scale.
  void decode_scales(int64_t row, float* decoded) const {
    const ScaleView& scales = weights_.scales;
    const int64_t band = weights_.tiling.tile_rows == 1 ? row : row / weights_.tiling.tile_rows;
    if (scales.group_stride != bytes_of(scales.dtype)) {
      for (int64_t group = 0; group < scales.groups; ++group) {
        const char* address = scales.at(band, group);
        decoded[group] = Element::kId == DType::kUInt4 ? scales.load_float(address) : scales.load(address, 1);
      }
      return;
    }
    select(List<F32, E4M3, E8M0, BF16, F16>{}, scales.dtype, [&]<class Type>(Type) {
      for_each_vector(scales.groups,
                      [=, stored = Stream<Type>(scales.rows.at(band), 0)](int64_t i, auto lanes) {
                        save(decoded + i, kWhole, stored.read(i, lanes));
                      });
    });
  }

  void decode_zero_points(int64_t row, float* __restrict offsets) const {
    const char* bytes = weights_.zero_points.rows.at(row);
    const int64_t groups = weights_.zero_points.groups, stride = weights_.zero_points.group_stride;
    for (int64_t group = 0; group < groups; ++group)
      offsets[group] = zero_point_offset(bytes[group * stride]);
  }

  template <int Tokens>
  [[gnu::flatten]] void multiply_row(int64_t row, const float* scales, const float* offsets,
                                     int64_t token) const {
    if constexpr (Tokens > 1) {
      if (token + Tokens > gemm_.m) return multiply_row<Tokens - 1>(row, scales, offsets, token);
    }
    const char* codes = weights_.codes.at(row);
    const int64_t bytes = byte_offset<Element>(gemm_.k), whole_steps = bytes / sizeof(Words);
    const Words lanes = from_lanes<Words>([](int lane) { return lane; }),
                groups = lanes >> at_most(group_shift_, 31);
    Floats totals[Tokens] = {}, sums[Tokens] = {};
    const auto of_each_word = [&](const float* of_groups, int64_t step) {
      return look_up(load(of_groups + (step * kLanes >> group_shift_), kWhole), groups);
    };
    const auto add = [&](int64_t step, Words words) {
      const Floats factors = of_each_word(scales, step),
                   offset = HasZeroPoints ? of_each_word(offsets, step) : Floats{};
      Floats of_words[Tokens] = {};
#pragma GCC unroll 8
      for (int i = 0; i < kCodes; ++i) {
        Floats values = decode_lowest<Element>(words >> i * Element::kBits);
        if constexpr (HasZeroPoints) values -= offset;
        for (int t = 0; t < Tokens; ++t)
          of_words[t] = multiply_add(
              values, load(x_ + ((token + t) * steps_ + step) * kStep + i * kLanes, kWhole), of_words[t]);
      }
      for (int t = 0; t < Tokens; ++t) sums[t] = multiply_add(of_words[t], factors, sums[t]);
    };

    for (int64_t first = 0; first < whole_steps; first += kStepsInASum) {
      for (int64_t step = first; step < at_most(first + kStepsInASum, whole_steps); ++step) {
        __builtin_prefetch(
            reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(codes) + step * sizeof(Words) + 2048));
        add(step, Words(load(codes + step * sizeof(Words), kWhole)));
      }
      for (int t = 0; t < Tokens; ++t) totals[t] += std::exchange(sums[t], Floats{});
    }
    if (whole_steps < steps_) {
      Words words = {};
      std::memcpy(&words, codes + whole_steps * sizeof(Words), bytes % sizeof(Words));
      add(whole_steps, words);
    }
    for (int t = 0; t < Tokens; ++t) store(totals[t] + sums[t], token + t, row);
  }

  void store(Floats sums, int64_t token, int64_t row) const {
    const Words lanes = from_lanes<Words>([](int lane) { return lane; });
#pragma GCC unroll 4
    for (uint32_t distance = 1; distance < kLanes; distance *= 2) sums += look_up(sums, lanes ^ distance);
    const float global = weights_.global_scale.at(row);
    float value = Nvfp4Rule::is_valid(global) ? sums[0] / global : from_bits(kNanBits), bias = 0;
    if (gemm_.epilogue.bias.is_present())
      widen(gemm_.epilogue.bias.dtype, gemm_.epilogue.bias.rows.data, row, 1, &bias);
    value += bias;
    select(FloatTypes{}, gemm_.dtype, [&]<class Type>(Type) {
      const uint32_t code = Type::encode(value);
      std::memcpy(gemm_.epilogue.output.at<Type>(token, row), &code, Type::kBits / 8);
    });
  }

  const Gemm& gemm_;
  const QuantizedRows& weights_;
  int64_t steps_;
  int group_shift_;
  float* x_;
};

template <class Element, bool HasZeroPoints>
void multiply(const Gemm& gemm, Runtime& runtime) {
  const GemmLoop<Element, HasZeroPoints> loop(gemm, runtime);
  parallel_for(runtime, gemm.n, gemm.k * gemm.m / 4,
               [&](int64_t begin, int64_t end) { loop.multiply_rows(begin, end); });
}

}  // namespace

bool try_run(const Gemm& gemm, Runtime& runtime) {
  if (gemm.m > largest_m(gemm) || gemm.m * round_up(gemm.k, 8 * kLanes) * 4 > kMostScratchBytes ||
      !group_shift(gemm.weights, gemm.k))
    return false;
  if (runtime.is_logging)
    runtime.log(std::string(instruction_set()) + " loops: GEMM of " + std::to_string(gemm.m) + " x " +
                std::to_string(gemm.n) + " x " + std::to_string(gemm.k) + " " + name_of(gemm.dtype));
  if (gemm.weights.zero_points.is_present()) {
    multiply<UInt4, true>(gemm, runtime);
  } else {
    select(GroupElements{}, gemm.weights.element,
           [&]<class Element>(Element) { multiply<Element, false>(gemm, runtime); });
  }
  return true;
}

}  // namespace quantops::cpu::QUANTOPS_ISA
