// Whether the framework's bfloat16 GEMM is worth calling, which the CPU loops and the binding both ask.
#pragma once

#include <string_view>

#include "quantops/backend.h"

namespace quantops::cpu {

// Every processor with AMX has AVX512-BF16 too. With neither, a bfloat16 GEMM is slower than a float32 one.
inline bool has_bfloat16_products() {
#if defined(__x86_64__)
  return std::string_view(instruction_set()) == "avx512" && __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

}  // namespace quantops::cpu
