// Turns a run-time id into a type.
#pragma once

#include <stdexcept>
#include <type_traits>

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

// The same when compiling.
template <auto Id, class First, class... Others>
constexpr auto member_with(List<First, Others...>) {
  if constexpr (First::kId == Id)
    return std::type_identity<First>{};
  else
    return member_with<Id>(List<Others...>{});
}

template <class Types, auto Id>
using Selected = typename decltype(member_with<Id>(Types{}))::type;

}  // namespace quantops
