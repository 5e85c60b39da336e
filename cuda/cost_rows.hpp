// Cost matrices built from points.
#pragma once

#include "context.hpp"

namespace fastot::gpu {

// Costs of up to this many coordinates are computed inside the sweeps, and never built.
constexpr Index kMostFusedDimensions = 7;

// Rows [first_row, first_row + rows) of problems [first_problem, first_problem + count).
struct CostBlock {
  Index first_problem, count, first_row, rows;
};

// From the differences of the coordinates, in float64 unless `in_float32`, to a contiguous `out`.
// A cost that is not finite, or the cosine of a zero vector with weight, is written as NaN.
void build_costs(const Context& context, const Problems& problems, const CostBlock& block,
                 bool in_float32, View out);

}  // namespace fastot::gpu
