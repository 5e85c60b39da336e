#include "runtime/sort.hpp"

#include <algorithm>

namespace fastot {

void sort_by_key(const std::uint64_t* keys, Index* order, Index count, Monitor& monitor) {
  std::uint16_t comparisons = 0;
  std::stable_sort(order, order + count, [&](Index p, Index q) {
    if (++comparisons == 0) monitor.poll();
    return keys[p] < keys[q];
  });
}

}  // namespace fastot
