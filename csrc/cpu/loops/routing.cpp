// Choosing experts, and adding up their outputs.
#include <algorithm>
#include <functional>
#include <vector>

#include "cpu/loops/convert.h"
#include "cpu/loops/parallel.h"
#include "cpu/loops/vectors.h"
#include "quantops/scores.h"

namespace quantops::cpu::QUANTOPS_ISA {
namespace {

// In the order of a warp's sum.
float sum_of(const std::vector<float>& terms) {
  float sums[kPartialSums] = {};
  for (size_t first = 0; first < terms.size(); first += kPartialSums) {
    const size_t count = at_most<size_t>(kPartialSums, terms.size() - first);
    for (size_t i = 0; i < count; ++i) sums[i] += terms[first + i];
  }
  for (int half = kPartialSums / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) sums[i] += sums[i + half];
  }
  return sums[0];
}

// One thread's buffers, and its work on a token.
class Router {
 public:
  explicit Router(const TopK& top)
      : top_(top),
        logits_(top.experts),
        bias_(top.experts),
        values_(top.experts),
        weights_(top.k),
        ranks_(top.experts) {
    widen(top.bias, 0, 0, top.experts, bias_.data());
  }

  void route(int64_t token) {
    widen(top_.dtype, top_.logits.at(token), 0, top_.experts, logits_.data());
    const Scorer scorer = measure();
    rank(scorer);
    for (int64_t j = 0; j < top_.k; ++j) {
      const auto expert = static_cast<int32_t>(~ranks_[j]);
      std::memcpy(top_.indices.at(token) + j * sizeof expert, &expert, sizeof expert);
      weights_[j] = scorer(logits_[expert]);
    }
    if (const float sum = sum_of(weights_); top_.renormalizes && sum != 0) {
      for (float& weight : weights_) weight /= sum;
    }
    narrow(DType::kF32, weights_.data(), top_.k, top_.weights.at(token), 0);
  }

 private:
  Scorer measure() {
    if (top_.score != Score::kSoftmax) return {top_.score};
    Scorer scorer = {top_.score, -kInfinity};
    for (const float logit : logits_) scorer.largest = at_least(scorer.largest, logit);
    std::ranges::transform(logits_, values_.begin(), [scorer](float logit) { return scorer.term(logit); });
    scorer.total = sum_of(values_);
    return scorer;
  }

  // Puts the k best first. A rank is a key, and below it the expert's number, inverted to settle ties.
  void rank(Scorer scorer) {
    if (top_.bias.is_present()) {
      std::ranges::transform(logits_, bias_, values_.begin(),
                             [scorer](float logit, float bias) { return scorer(logit) + bias; });
    }
    const std::vector<float>& values = top_.bias.is_present() ? values_ : logits_;
    for (size_t i = 0; i < values.size(); ++i)
      ranks_[i] = uint64_t{sort_key(values[i])} << 32 | ~static_cast<uint32_t>(i);
    std::partial_sort(ranks_.begin(), ranks_.begin() + top_.k, ranks_.end(), std::greater());
  }

  const TopK& top_;
  std::vector<float> logits_, bias_, values_, weights_;
  std::vector<uint64_t> ranks_;
};

template <class T>
void combine(const Combination& sum, Run run) {
  const int64_t count = run.end - run.begin;
  Block totals;
  std::fill_n(totals, round_up(count, kLanes), 0.0f);
  for (int64_t j = 0; j < sum.k; ++j) {
    float weight;
    widen(sum.weight_dtype, sum.weights.at(run.row), j, 1, &weight);
    for_each_vector(
        count, [&, weight, x = Stream<T>(sum.x.at(run.row * sum.k + j), run.begin)](int64_t i, auto lanes) {
          save(totals + i, kWhole, load(totals + i, kWhole) + x.read(i, lanes) * weight);
        });
  }
  narrow(sum.dtype, totals, count, sum.output.at(run.row), run.begin);
}

void solve(const TopK& top, Runtime& runtime) {
  parallel_for(runtime, top.tokens, int64_t{8} * top.experts, [&](int64_t begin, int64_t end) {
    Router router(top);
    for (int64_t token = begin; token < end; ++token) router.route(token);
  });
}

void solve(const Combination& sum, Runtime& runtime) {
  const int64_t per_token = ceil_div(sum.cols, kBlock);
  select(FloatTypes{}, sum.dtype, [&]<class T>(T) {
    parallel_for(runtime, sum.tokens * per_token, sum.k * at_most(sum.cols, kBlock),
                 [&](int64_t begin, int64_t end) {
                   for (int64_t unit = begin; unit < end; ++unit) {
                     const int64_t col = unit % per_token * kBlock;
                     combine<T>(sum, {unit / per_token, col, at_most(col + kBlock, sum.cols)});
                   }
                 });
  });
}

}  // namespace

void route(const Routing& routing, Runtime& runtime) {
  std::visit(
      [&](const auto& each) {
        if (runtime.is_logging)
          runtime.log(std::string(instruction_set()) + " loops: routing of " + std::to_string(each.tokens) +
                      " x " + std::to_string(each.k) + " " + name_of(each.dtype));
        solve(each, runtime);
      },
      routing);
}

}  // namespace quantops::cpu::QUANTOPS_ISA
