// Splits work between the framework's threads.
#pragma once

#include "cpu/loops/loops.h"
#include "quantops/float_environment.h"

namespace quantops::cpu::QUANTOPS_ISA {

// Calls body(begin, end) on ranges of `count` units of about `unit_size` values each.
template <class Body>
void parallel_for(Runtime& runtime, int64_t count, int64_t unit_size, Body body) {
  constexpr int64_t kValuesWorthAThread = 32768;
  const auto task = [](int64_t begin, int64_t end, void* state) {
    const IeeeDefaults in_this_thread;
    (*static_cast<Body*>(state))(begin, end);
  };
  runtime.parallel_for(count, ceil_div(kValuesWorthAThread, at_least<int64_t>(unit_size, 1)), task, &body);
}

// Columns [begin, end) of one row.
struct Span {
  int64_t row, begin, end;
};

// Cuts every row into spans of `width` columns. `make_worker()` gives a thread its function of a Span.
template <class MakeWorker>
void for_each_span(Runtime& runtime, const Source& source, int64_t width, MakeWorker make_worker) {
  const int64_t per_row = at_least<int64_t>(ceil_div(source.cols, width), 1);
  parallel_for(runtime, source.rows * per_row, at_most(width, source.cols), [&](int64_t begin, int64_t end) {
    auto worker = make_worker();
    int64_t row = begin / per_row, part = begin % per_row;
    for (int64_t unit = begin; unit < end; ++unit) {
      worker(Span{row, part * width, at_most((part + 1) * width, source.cols)});
      if (++part == per_row) part = 0, ++row;
    }
  });
}

// Calls body(col, count) on the blocks of a span.
template <class Body>
void for_each_block(Span span, Body body, int64_t block = kBlock) {
  for (int64_t col = span.begin; col < span.end; col += block) body(col, at_most(block, span.end - col));
}

}  // namespace quantops::cpu::QUANTOPS_ISA
