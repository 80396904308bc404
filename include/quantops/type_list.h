// Turns a run-time id into a type.
#pragma once

#include <stdexcept>

#include "quantops/bits.h"

namespace quantops {

template <class... Types>
struct List {};

// Calls `visit` with the member of the list whose `kId` is `id`, and says whether there was one.
#if defined(__CUDACC__)
#pragma nv_exec_check_disable
#endif
template <class... Types, class Id, class Visitor>
QUANTOPS_INLINE bool try_select(List<Types...>, Id id, Visitor&& visit) {
  return ((Types::kId == id && (visit(Types{}), true)) || ...);
}

template <class... Types, class Id, class Visitor>
void select(List<Types...> list, Id id, Visitor&& visit) {
  if (!try_select(list, id, visit)) throw std::logic_error("quantops: no kernel was built for this case");
}

}  // namespace quantops
