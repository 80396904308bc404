// The element types that codes are stored in.
#pragma once

#include "quantops/elements/fp4.h"
#include "quantops/elements/fp8.h"
#include "quantops/elements/integers.h"

namespace quantops {

using ByteElements = List<E4M3, E5M2, Int8, UInt8>;
using GroupElements = List<E4M3, E5M2, Int8, E2M1, UInt4>;
using Elements = List<E4M3, E5M2, Int8, UInt8, E2M1, UInt4>;
using ZeroPointTypes = List<Int32, Int8, UInt8, F32>;

}  // namespace quantops
