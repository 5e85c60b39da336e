// CUB's stable sort of pairs, on the host.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <numeric>
#include <vector>

namespace cub::DeviceRadixSort {

template <class Key, class Value>
cudaError_t SortPairs(void* scratch, std::size_t& bytes, const Key* keys, Key* sorted_keys,
                      const Value* values, Value* sorted_values, long count, int, int,
                      cudaStream_t) {
  bytes = 1;
  if (!scratch) return cudaSuccess;
  std::vector<long> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](long p, long q) { return keys[p] < keys[q]; });
  for (long i = 0; i < count; ++i)
    sorted_keys[i] = keys[order[i]], sorted_values[i] = values[order[i]];
  return cudaSuccess;
}

}  // namespace cub::DeviceRadixSort
