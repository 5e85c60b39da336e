// A sweep over rows too short to fill a vector, with a row to each lane, in float64.
#pragma once

#include "kernels/team.hpp"
#include "solver/exact_cost.hpp"
#include "solver/sweep.hpp"

namespace fastot {
namespace {

inline void sweep_tall(CpuTeam& team, const ExactCost cost, const Sweep sweep) {
  constexpr int M = ExactCost::kMostShortColumns;
  const double sharpness = kLog2E / sweep.reg;
  const auto columns = team.sum<M>(cost.n, [=](SimdLanes at, Doubles* totals) {
    Doubles terms[M], sum{}, dot{};
    Doubles peak = at.all(-kInfinity);
    for (int j = 0; j < M && j < cost.m; ++j) {
      cost.swapped().rows<1>(at, j, terms + j);
      terms[j] = sweep.bias[j] - terms[j];
      peak = larger(peak, terms[j]);
    }
    for (int j = 0; j < M && j < cost.m; ++j) {
      // Denormals are slow, and below the columns' floor.
      const Doubles exponent = (terms[j] - peak) * sharpness;
      sum += terms[j] = exponent > -950 ? power_of_two(larger(exponent, at.all(-950))) : Doubles{};
      if (sweep.probe) dot += terms[j] * sweep.probe[j];
    }
    const auto has_weight = at(sweep.weight) > 0;
    const Doubles minimum = sweep.minimum(at, -peak * sharpness, sum);
    if (sweep.kind == SweepKind::kMarginal)
      at.set(sweep.softmin, has_weight ? minimum : at(sweep.softmin));
    const Doubles factor = sweep.factor(at, minimum, sum, sweep.probe ? dot : at.all(1));
    for (int j = 0; j < M && j < cost.m; ++j) {
      const Doubles term = sweep.kind == SweepKind::kSquares ? terms[j] * terms[j] : terms[j];
      totals[j] += has_weight ? factor * term : Doubles{};
    }
  });
  for (Index j = 0; j < padded(cost.m); ++j) sweep.columns[j] = j < M ? columns[j] : 0;
}

}  // namespace
}  // namespace fastot
