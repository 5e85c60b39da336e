#include "runtime/sort.hpp"

#include <algorithm>

namespace fastot {

void sort_by_key(const std::uint64_t* keys, Index* order, Index count) {
  std::stable_sort(order, order + count, [keys](Index p, Index q) { return keys[p] < keys[q]; });
}

}  // namespace fastot
