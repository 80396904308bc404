// The fast route from codes and scales to stored values.
#pragma once

#include "cpu/loops/loops.h"

namespace quantops::cpu::QUANTOPS_ISA {

// Returns false, with nothing done, for a job that is not a plain decoding of groups of whole vectors.
bool try_decode(const Job& job, const sinks::Store& sink, Runtime& runtime);

}  // namespace quantops::cpu::QUANTOPS_ISA
