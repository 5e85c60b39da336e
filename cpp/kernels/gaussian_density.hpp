// Gaussian log-densities and their softmax, for a block of points with one point per lane.
//
// All in float64: EM's stopping rule reads gains far below float32's rounding. The mean is
// subtracted before whitening, so nothing cancels for data far from the origin.
#pragma once

#include "kernels/simd.hpp"
#include "solver/gaussians.hpp"

namespace fastot {
namespace {

constexpr int kPointVectors = kRegisters / 8;
constexpr int kPointGroup = kPointVectors * kLanes<double>;

// Adds the squares of R whitened coordinates, from `first` on. `centred` is (d, kPointGroup).
template <int R>
FASTOT_INLINE void add_whitened_squares(const double* whitener, Index d, Index first,
                                        const double* centred, Doubles* squares) {
  Doubles z[R][kPointVectors] = {};
  const double* rows = whitener + first * d;
  const auto add_column = [&](Index k, int from_row) __attribute__((always_inline)) {
    for (int v = 0; v < kPointVectors; ++v) {
      const Doubles x = load(centred + k * kPointGroup + v * kLanes<double>);
      for (int r = 0; r < R; ++r) {
        if (r >= from_row) z[r][v] += rows[r * d + k] * x;
      }
    }
  };
  for (Index k = 0; k < first; ++k) add_column(k, 0);
#pragma GCC unroll 4
  for (int r = 0; r < R; ++r) add_column(first + r, r);
  for (int r = 0; r < R; ++r) {
    for (int v = 0; v < kPointVectors; ++v) squares[v] += z[r][v] * z[r][v];
  }
}

FASTOT_INLINE void store_terms(double offset, const Doubles* squares, double* terms) {
  for (int v = 0; v < kPointVectors; ++v) {
    // An overflow leaves the point far, not undefined.
    const Doubles distance = squares[v] < 1e308 ? squares[v] : splat(1e308);
    store(terms + v * kLanes<double>, offset - 0.5 * distance);
  }
}

// `points` is (d, kPointGroup). Writes kPointGroup terms of one component.
FASTOT_INLINE void component_terms(const MixtureJob& job, Index component, const double* points,
                                   double* centred, double* terms) {
  const Index d = job.d;
  const double *mean = job.means + component * d, *whitener = job.whiteners + component * d * d;
  for (Index k = 0; k < d; ++k) {
    const double centre = mean[k];
    for (Index p = k * kPointGroup; p < (k + 1) * kPointGroup; p += kLanes<double>) {
      store(centred + p, load(points + p) - centre);
    }
  }
  Doubles squares[kPointVectors] = {};
  Index row = 0;
  for (; row + 4 <= d; row += 4) add_whitened_squares<4>(whitener, d, row, centred, squares);
  if (d & 2) add_whitened_squares<2>(whitener, d, row, centred, squares);
  if (d & 1) add_whitened_squares<1>(whitener, d, d - 1, centred, squares);
  store_terms(job.offsets[component], squares, terms);
}

// The same for C diagonal components from `first` on, whose terms lie `stride` apart.
template <int C>
FASTOT_INLINE void diagonal_terms(const MixtureJob& job, Index first, const double* points,
                                  double* terms, Index stride) {
  const Index d = job.d;
  const double *means = job.means + first * d, *whiteners = job.whiteners + first * d;
  Doubles squares[C][kPointVectors] = {};
  for (Index k = 0; k < d; ++k) {
    for (int v = 0; v < kPointVectors; ++v) {
      const Doubles x = load(points + k * kPointGroup + v * kLanes<double>);
      for (int c = 0; c < C; ++c) {
        const Doubles z = (x - means[c * d + k]) * whiteners[c * d + k];
        squares[c][v] += z * z;
      }
    }
  }
  for (int c = 0; c < C; ++c) store_terms(job.offsets[first + c], squares[c], terms + c * stride);
}

// Turns one vector of points' terms into responsibilities, and returns their log-densities.
FASTOT_INLINE Doubles softmax(double* terms, Index components, Index stride) {
  Doubles peak = load(terms), sum{};
  for (Index k = 1; k < components; ++k) peak = larger(peak, load(terms + k * stride));
  for (Index k = 0; k < components; ++k) {
    const Doubles term = exponential(load(terms + k * stride) - peak);
    store(terms + k * stride, term);
    sum += term;
  }
  const Doubles share = 1 / sum;
  for (Index k = 0; k < components; ++k)
    store(terms + k * stride, load(terms + k * stride) * share);
  return peak + logarithm(sum);
}

}  // namespace
}  // namespace fastot
