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
struct Run {
  int64_t row, begin, end;
};

// Cuts every row into runs of `width` columns. `make_worker()` gives a thread its function of a Run.
template <class MakeWorker>
void for_each_run(Runtime& runtime, const auto& job, int64_t width, MakeWorker make_worker) {
  const int64_t per_row = at_least<int64_t>(ceil_div(job.cols, width), 1);
  parallel_for(runtime, job.rows * per_row, at_most(width, job.cols), [&](int64_t begin, int64_t end) {
    auto worker = make_worker();
    int64_t row = begin / per_row, part = begin % per_row;
    for (int64_t unit = begin; unit < end; ++unit) {
      worker(Run{row, part * width, at_most((part + 1) * width, job.cols)});
      if (++part == per_row) part = 0, ++row;
    }
  });
}

// Calls body(col, count) on the blocks of a run.
template <class Body>
void for_each_block(Run run, Body body, int64_t block = kBlock) {
  for (int64_t col = run.begin; col < run.end; col += block) body(col, at_most(block, run.end - col));
}

}  // namespace quantops::cpu::QUANTOPS_ISA
