#include <cub/device/device_radix_sort.cuh>

#include "launch.cuh"

namespace fastot::gpu {

void sort_by_key(const std::uint64_t* keys, Index* order, Index count, const Context& context) {
  std::uint64_t* sorted_keys = nullptr;
  Index* sorted = nullptr;
  std::size_t bytes = 0;
  const auto sort = [&](void* scratch) {
    check(cub::DeviceRadixSort::SortPairs(scratch, bytes, keys, sorted_keys, order, sorted, count,
                                          0, 64, stream_of(context)),
          "a sort");
  };
  sort(nullptr);  // Measures its scratch.
  Memory memory(context);
  sort(with_scratch(memory, [&](Arena& arena) {
    sorted_keys = arena.take<std::uint64_t>(count);
    sorted = arena.take<Index>(count);
    return arena.take<char>(bytes);
  }));
  check(cudaMemcpyAsync(order, sorted, count * sizeof(Index), cudaMemcpyDeviceToDevice,
                        stream_of(context)),
        "a copy");
}

}  // namespace fastot::gpu
