#pragma once

#include "runtime/monitor.hpp"

namespace fastot {

// Sorts `order`, a list of places in `keys`, by key and then by place.
void sort_by_key(const std::uint64_t* keys, Index* order, Index count, Monitor& monitor);

}  // namespace fastot
