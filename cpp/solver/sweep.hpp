// The one pass over the cost that a geometry must make fast.
//
// With pi[i, j] = exp((bias[j] - cost[i, j] + softmin[i]) / reg), whose rows sum to 1, and the
// row masses r[i] = a[i] exp(-kappa (softmin[i] - level)), a sweep returns one of
//   kMarginal   softmin, and columns[j] = sum_i r[i] pi[i, j];
//   kProduct    columns[j] = sum_i r[i] pi[i, j] (pi probe)[i];
//   kSquares    columns[j] = sum_i r[i] pi[i, j]^2.
// The last two are the pieces of the Hessian, and are given the right softmin as `guess`.
#pragma once

#include "solver/portable.hpp"

namespace fastot {
namespace {

enum class SweepKind { kMarginal, kProduct, kSquares };

struct Sweep {
  SweepKind kind;
  bool precise;  // In float64.
  double reg, kappa, level;
  const double *weight, *log_weight;
  const double* bias;
  const double* guess;  // An earlier softmin, or null.
  const double* probe;
  double* softmin;
  double* columns;

  FASTOT_SHARED double row_mass(Index row, double row_softmin) const {
    if (kappa == 0 || weight[row] == 0) return weight[row];
    // The cap only bites when `level` is far off, and then the driver sweeps again.
    return exp(smaller(log_weight[row] - kappa * (row_softmin - level), 40.0));
  }
};

// Below this a column's sum may have lost terms to underflow.
FASTOT_SHARED double column_floor(bool precise) { return precise ? 0x1p-900 : 0x1p-70; }

// A row is exponentiated with its last softmin as the shift, and redone with its maximum if the
// sum leaves this range.
template <class Real>
FASTOT_SHARED bool is_safe_row_sum(Real sum) {
  return sum > Real(0x1p-20) && sum < Real(0x1p24);
}

}  // namespace
}  // namespace fastot
