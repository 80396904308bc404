// Picks the build of the CPU loops that this processor can run.
#include "quantops/backend.h"

#include <cstdlib>
#include <string_view>

namespace quantops::cpu {

namespace portable {
bool run(Job& job, Runtime& runtime);
}
namespace avx2 {
bool run(Job& job, Runtime& runtime);
}
namespace avx512 {
bool run(Job& job, Runtime& runtime);
}

namespace {

struct Choice {
  const char* name;
  bool (*run)(Job&, Runtime&);
};

// QUANTOPS_CPU names the widest build to consider.
Choice choose() {
#if defined(QUANTOPS_WITH_AVX)
  const char* setting = std::getenv("QUANTOPS_CPU");
  const std::string_view limit = setting != nullptr ? setting : "";
  const bool has_avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("f16c");
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (has_avx2 && limit != "portable") {
    return has_avx512 && limit != "avx2" ? Choice{"avx512", avx512::run} : Choice{"avx2", avx2::run};
  }
#endif
  return {"portable", portable::run};
}

const Choice& chosen() {
  static const Choice choice = choose();
  return choice;
}

}  // namespace

bool run(Job& job, Runtime& runtime) { return chosen().run(job, runtime); }

const char* instruction_set() { return chosen().name; }

}  // namespace quantops::cpu
