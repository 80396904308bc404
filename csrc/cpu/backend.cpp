// Picks the build of the CPU loops that this processor can run.
#include "quantops/backend.h"

#include <cstdlib>
#include <string_view>

namespace quantops::cpu {

#define QUANTOPS_DECLARE_LOOPS(isa)                                    \
  namespace isa {                                                      \
  void run(Job& job, Runtime& runtime);                                \
  bool try_run(const Gemm& gemm, Runtime& runtime);                    \
  void differentiate(const BackwardPass& pass, Runtime& runtime);      \
  void route(const Routing& routing, Runtime& runtime);                \
  constexpr Loops kLoops = {#isa, run, try_run, differentiate, route}; \
  }

struct Loops {
  const char* name;
  void (*run)(Job&, Runtime&);
  bool (*try_run)(const Gemm&, Runtime&);
  void (*differentiate)(const BackwardPass&, Runtime&);
  void (*route)(const Routing&, Runtime&);
};

QUANTOPS_DECLARE_LOOPS(portable)
#if defined(QUANTOPS_WITH_AVX)
QUANTOPS_DECLARE_LOOPS(avx2)
QUANTOPS_DECLARE_LOOPS(avx512)
#endif

namespace {

// QUANTOPS_CPU names the widest build to consider.
Loops choose() {
#if defined(QUANTOPS_WITH_AVX)
  const char* setting = std::getenv("QUANTOPS_CPU");
  const std::string_view limit = setting != nullptr ? setting : "";
  const bool has_avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("f16c");
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (has_avx2 && limit != "portable") {
    return has_avx512 && limit != "avx2" ? avx512::kLoops : avx2::kLoops;
  }
#endif
  return portable::kLoops;
}

const Loops& chosen() {
  static const Loops choice = choose();
  return choice;
}

}  // namespace

void run(Job& job, Runtime& runtime) { chosen().run(job, runtime); }

bool try_run(const Gemm& gemm, Runtime& runtime) { return chosen().try_run(gemm, runtime); }

void run(const BackwardPass& pass, Runtime& runtime) { chosen().differentiate(pass, runtime); }

void run(const Routing& routing, Runtime& runtime) { chosen().route(routing, runtime); }

const char* instruction_set() { return chosen().name; }

}  // namespace quantops::cpu
