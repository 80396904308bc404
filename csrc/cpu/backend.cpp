// Picks the build of the CPU loops that this processor can run.
#include "quantops/backend.h"

#include <cstdlib>
#include <string_view>

namespace quantops::cpu {

namespace portable {
extern const Backend kLoops;
}
namespace avx2 {
extern const Backend kLoops;
}

namespace {

struct Choice {
  const char* name;
  const Backend* loops;
};

Choice choose() {
#if defined(QUANTOPS_WITH_AVX2)
  const char* forced = std::getenv("QUANTOPS_CPU");
  const bool wants_portable = forced != nullptr && std::string_view(forced) == "portable";
  if (!wants_portable && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("f16c")) {
    return {"avx2", &avx2::kLoops};
  }
#endif
  return {"portable", &portable::kLoops};
}

const Choice& chosen() {
  static const Choice choice = choose();
  return choice;
}

}  // namespace

const Backend& backend() { return *chosen().loops; }

const char* instruction_set() { return chosen().name; }

}  // namespace quantops::cpu
