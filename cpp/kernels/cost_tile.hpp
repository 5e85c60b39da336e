// The costs between a few points of many coordinates, with vectors along the coordinates.
#pragma once

#include <utility>

#include "kernels/simd.hpp"
#include "solver/exact_cost.hpp"

namespace fastot {
namespace {

constexpr int kTileColumns = kRegisters / 8, kTileEntries = kRows * kTileColumns;

// The sums of neighbouring lanes: those of p, and then those of q.
template <class V, std::size_t... kLane>
FASTOT_INLINE V add_neighbours(V p, V q, std::index_sequence<kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(p, q, 2 * kLane...) +
         __builtin_shufflevector(p, q, 2 * kLane + 1 ...);
#else
  constexpr decltype(p < q) kEven{2 * kLane...};
  return __builtin_shuffle(p, q, kEven) + __builtin_shuffle(p, q, kEven + 1);
#endif
}

// Lane k has the sum of the lanes of vector k.
template <class Real, int kCount = kLanes<Real>>
FASTOT_INLINE Vec<Real> sum_each(const Vec<Real>* vectors) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    return add_neighbours(sum_each<Real, kCount / 2>(vectors),
                          sum_each<Real, kCount / 2>(vectors + kCount / 2),
                          std::make_index_sequence<kLanes<Real>>());
  }
}

// Adds the terms of d coordinates to a tile of sums, row by row. `meanwhile` is called for each
// vector of them.
template <Metric kMetric, class Real, class Meanwhile>
FASTOT_INLINE void add_tile(const Real* const* rows, const Real* const* columns, Index d,
                            Real* tile, Meanwhile meanwhile) {
  Vec<Real> sums[kTileEntries] = {};
  const auto add = [&](auto coordinates) __attribute__((always_inline)) {
#pragma GCC unroll 16
    for (int entry = 0; entry < kTileEntries; ++entry) {
      const Vec<Real> gap =
          coordinates(rows[entry / kTileColumns]) - coordinates(columns[entry % kTileColumns]);
      sums[entry] = add_term(kMetric, sums[entry], gap);
    }
  };
  Index k = 0;
  for (; k + kLanes<Real> <= d; k += kLanes<Real>) {
    meanwhile();
    add([&](const Real* point) { return load(point + k); });
  }
  if (k < d) add([&](const Real* point) { return load_first<Real>(point + k, d - k); });
#pragma GCC unroll 8
  for (int entry = 0; entry < kTileEntries; entry += kLanes<Real>)
    store(tile + entry, load(tile + entry) + sum_each<Real>(sums + entry));
}

}  // namespace
}  // namespace fastot
