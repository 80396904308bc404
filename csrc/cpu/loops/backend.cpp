#include "cpu/loops/loops.h"

namespace quantops::cpu::QUANTOPS_ISA {

extern const Backend kLoops = {store, quantize, quantize_static};

}  // namespace quantops::cpu::QUANTOPS_ISA
