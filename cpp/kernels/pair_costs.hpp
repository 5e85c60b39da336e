// The costs between few points of many coordinates, with vectors along the coordinates.
#pragma once

#include "kernels/simd.hpp"
#include "solver/pair_problem.hpp"

namespace fastot {
namespace {

template <Metric kMetric>
void sum_along_coordinates(const PairSide& x, const PairSide& y, double* matrix) {
  constexpr int kWide = kRegisters / 8;
  for (Index i = 0; i < x.size; i += kRows) {
    for (Index j = 0; j < y.size; j += kWide) {
      const double *rows[kRows], *columns[kWide];
      for (int r = 0; r < kRows; ++r) rows[r] = x.points + smaller(i + r, x.size - 1) * x.stride;
      for (int c = 0; c < kWide; ++c) columns[c] = y.points + smaller(j + c, y.size - 1) * y.stride;
      Doubles sums[kRows * kWide] = {};
      for (Index k = 0; k < x.d; k += kLanes<double>) {
#pragma GCC unroll 16
        for (int entry = 0; entry < kRows * kWide; ++entry) {
          const Doubles gap = load(rows[entry / kWide] + k) - load(columns[entry % kWide] + k);
          sums[entry] = add_term(kMetric, sums[entry], gap);
        }
      }
#pragma GCC unroll 16
      for (int entry = 0; entry < kRows * kWide; ++entry) {
        const Index row = smaller(i + entry / kWide, x.size - 1);
        matrix[row * y.size + smaller(j + entry % kWide, y.size - 1)] = sum_lanes(sums[entry]);
      }
    }
  }
}

inline void build_pair_costs(const PairProblem& problem, Metric metric) {
  double* matrix = reinterpret_cast<double*>(problem.matrix.data);
  metric == Metric::kCityblock
      ? sum_along_coordinates<Metric::kCityblock>(problem.x, problem.y, matrix)
      : sum_along_coordinates<Metric::kSquaredEuclidean>(problem.x, problem.y, matrix);
  if (metric != Metric::kEuclidean) return;
  for (Index k = 0; k < problem.x.size * problem.y.size; ++k) matrix[k] = sqrt(matrix[k]);
}

}  // namespace
}  // namespace fastot
