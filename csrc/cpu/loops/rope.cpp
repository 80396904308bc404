// Rotates each row between its producer and its store.
#include <algorithm>
#include <vector>

#include "cpu/loops/convert.h"
#include "cpu/loops/parallel.h"
#include "cpu/loops/producers.h"
#include "cpu/loops/vectors.h"

namespace quantops::cpu::QUANTOPS_ISA {
namespace {

// A short row's statistics are one long chain of steps. Those of several rows overlap.
constexpr int64_t kRowsAtOnce = 8;

// Its producer is a load, or an RMS norm that only weighs.
class Rotator {
 public:
  Rotator(const Job& job, const transforms::Rope& rope)
      : job_(job),
        rope_(rope),
        norm_(std::get_if<producers::Norm>(&job.producer)),
        x_(norm_ ? norm_->x : std::get<producers::Load>(job.producer).x),
        buffer_(4 * ceil_div(job.cols, kLanes)),
        values_(part(0)),
        weights_(part(1)),
        cos_(part(2)),
        sin_(part(3)) {
    if (!norm_) return;
    widen(norm_->weight, 0, 0, job.cols, weights_);
    for (int64_t i = 0; i < job.cols; ++i) weights_[i] += norm_->weight_offset;
  }

  // A token's heads are a short stretch of a QKV buffer, so reading ahead in memory would miss the next
  // token's.
  QUANTOPS_INLINE void prefetch(int64_t row) const {  // g++ drops a call that only prefetches
    const char* start = x_.at(row);
    for (int64_t byte = 0; byte < job_.cols * bytes_of(job_.dtype); byte += kCacheLine)
      __builtin_prefetch(start + byte);
  }

  // Rows come in rising order.
  void store(const RowProducer& producer, int64_t row, char* output) {
    if (row >= next_tokens_row_) widen_angles(row / rope_.heads);
    const int64_t stored = rope_.is_interleaved ? 0 : 2 * rope_.pairs;
    if (stored != 0)
      select(FloatTypes{}, job_.dtype,
             [&]<class Type>(Type) { store_halves<Type>(x_.at(row), producer.statistics(), output); });
    if (stored == job_.cols) return;
    for_each_block({row, stored, job_.cols},
                   [&](int64_t col, int64_t count) { producer.produce(col, count, values_ + col); });
    if (rope_.is_interleaved) rotate_neighbours(values_, cos_, sin_, rope_.pairs);
    narrow(job_.dtype, values_ + stored, job_.cols - stored, output, stored);
  }

 private:
  float* part(int index) { return reinterpret_cast<float*>(buffer_.data() + index * (buffer_.size() / 4)); }

  void widen_angles(int64_t token) {
    next_tokens_row_ = (token + 1) * rope_.heads;
    const int64_t table_row = rope_.table_row(token, rope_.positions.rows.at(token));
    if (table_row < 0) return void(std::fill_n(cos_, rope_.pairs, from_bits(kNanBits)));
    widen(rope_.cos, table_row, 0, rope_.pairs, cos_);
    widen(rope_.sin, table_row, 0, rope_.pairs, sin_);
  }

  static void rotate_neighbours(float* __restrict values, const float* cos, const float* sin, int64_t pairs) {
    for (int64_t i = 0; i < pairs; ++i)
      transforms::Rope::rotate(values[2 * i], values[2 * i + 1], cos[i], sin[i]);
  }

  template <class Type>
  void store_halves(char* input, RowStatistics statistics, char* output) const {
    const Stream<Type> x(input, 0), y(output, 0);
    const auto read = [x, statistics, weights = norm_ ? weights_ : nullptr](int64_t col, auto lanes) {
      if (!weights) return x.read(col, lanes);
      return round_to<Type>(x.read(col, lanes) * statistics.inverse_deviation * load(weights + col, lanes));
    };
    for_each_vector(rope_.pairs,
                    [read, y, pairs = rope_.pairs, cos = cos_, sin = sin_](int64_t i, auto lanes) {
                      Floats a = read(i, lanes), b = read(pairs + i, lanes);
                      transforms::Rope::rotate(a, b, load(cos + i, lanes), load(sin + i, lanes));
                      y.write(i, lanes, a);
                      y.write(pairs + i, lanes, b);
                    });
  }

  const Job& job_;
  const transforms::Rope& rope_;
  const producers::Norm* norm_;
  const Rows& x_;
  std::vector<Floats> buffer_;
  float *values_, *weights_, *cos_, *sin_;
  int64_t next_tokens_row_ = 0;
};

}  // namespace

void store_rotated(const Job& job, const transforms::Rope& rope, const sinks::Store& sink, Runtime& runtime) {
  parallel_for(runtime, job.rows, job.cols, [&](int64_t begin, int64_t end) {
    Rotator rotator(job, rope);
    std::vector<RowProducer> producers;
    for (int64_t first = begin; first < end; first += kRowsAtOnce) {
      const int64_t count = at_most(kRowsAtOnce, end - first);
      producers.clear();
      for (int64_t i = 0; i < count; ++i) producers.emplace_back(job, first + i);
      for (int64_t row = first; row < first + count; ++row) {
        rotator.prefetch(at_most(row + 3 * kRowsAtOnce, end - 1));
        rotator.store(producers[row - first], row, sink.output.at(row));
      }
    }
  });
}

}  // namespace quantops::cpu::QUANTOPS_ISA
