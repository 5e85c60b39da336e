// The fused log-sum-exp pass: one read and one exponential per entry.
//
// In base 2, a row's terms are e[j] = 2^(bias[j] - sharpness cost[j] + shift), with the row's last
// soft minimum as the shift. They go to a buffer; once their sum is known, they are added to the
// columns with the factor r / sum. That addition rides along with the next rows' exponentials, so
// the cost streams in without a pause.
#pragma once

#include "kernels/cost_rows.hpp"
#include "runtime/monitor.hpp"
#include "solver/sweep.hpp"

namespace fastot {
namespace {

// Column sums move from Real to float64 after this many rows.
constexpr Index kPanelRows = 64;

template <class Real>
struct RowGroup {
  Real sharpness;
  const Real* bias;
  Real *terms, *columns;  // The terms of kRows rows lie vector by vector, side by side.
  Real shift[kRows], sum[kRows];
  Real factor[kRows];  // Of the rows that are in `terms` and not yet in `columns`.
};

template <class Real>
FASTOT_INLINE void add_to_columns(const Real* terms, const Real* factor, Real* columns) {
  Vec<Real> total = load(columns);
  for (int r = 0; r < kRows; ++r) total += factor[r] * load(terms + r * kLanes<Real>);
  store(columns, total);
}

template <class Real, class Rows, bool kAddPrevious>
void exponentiate(const CostSource& source, Index first, RowGroup<Real>& shared) {
  const Rows rows(source, first);
  const RowGroup<Real> group = shared;
  Vec<Real> sum[kRows] = {};
  for_columns<Real>(
      rows, 0, source.m, [&](Index j, const Vec<Real>* cost) __attribute__((always_inline)) {
        Real* terms = group.terms + j * kRows;
        if constexpr (kAddPrevious) add_to_columns(terms, group.factor, group.columns + j);
        const Vec<Real> bias = load(group.bias + j);
        for (int r = 0; r < kRows; ++r) {
          const Vec<Real> term = power_of_two(bias - group.sharpness * cost[r] + group.shift[r]);
          store(terms + r * kLanes<Real>, term);
          sum[r] += term;
        }
      });
  for (int r = 0; r < kRows; ++r) shared.sum[r] = sum_lanes(sum[r]);
}

template <class Real, class Rows>
void shift_by_maximum(const CostSource& source, Index first, RowGroup<Real>& group) {
  const Rows rows(source, first);
  Vec<Real> top[kRows];
  for (auto& lanes : top) lanes = splat<Real>(-kInfinity);
  for_columns<Real>(rows, 0, source.m,
                    [&](Index j, const Vec<Real>* cost) __attribute__((always_inline)) {
                      const Vec<Real> bias = load(group.bias + j);
                      for (int r = 0; r < kRows; ++r)
                        top[r] = larger(top[r], bias - group.sharpness * cost[r]);
                    });
  for (int r = 0; r < kRows; ++r) group.shift[r] = -max_lanes(top[r]);
}

template <class Real>
struct RowKernels {
  using Kernel = void (*)(const CostSource&, Index, RowGroup<Real>&);
  using Builder = void (*)(const CostSource&, Index, Index, Real*);

  CostSource source;
  Kernel shift, exponentiate_and_add, exponentiate_only;
  Builder build_panel;  // If set, `source` is points, whose costs are built a panel at a time.
};

template <class Real, class Rows>
RowKernels<Real> row_kernels(const CostSource& source) {
  return {source, shift_by_maximum<Real, Rows>, exponentiate<Real, Rows, true>,
          exponentiate<Real, Rows, false>, nullptr};
}

// One thread's share of a sweep.
template <class Real>
struct SweepPart {
  const Sweep& sweep;
  const RowKernels<Real>& kernels;
  const Real* probe;
  RowGroup<Real> group;
  Real* panel;
  double* totals;

  // Going `backwards` every other time starts on the rows that are still in the cache.
  void run(Index begin, Index end, bool backwards, Monitor& monitor) {
    const Index size = padded(kernels.source.m);
    __builtin_memset(totals, 0, size * sizeof(double));
    __builtin_memset(group.columns, 0, size * sizeof(Real));
    const Index panels = groups(end - begin, kPanelRows);
    for (Index k = 0; k < panels; ++k) {
      const Index first = begin + (backwards ? panels - 1 - k : k) * kPanelRows;
      if (size * larger<Index>(kernels.source.d, 1) > 4096) monitor.poll();
      run_panel(first, smaller(first + kPanelRows, end));
    }
  }

  void run_panel(Index begin, Index end) {
    const FlushDenormals flush;
    CostSource source = kernels.source;
    if (kernels.build_panel) {
      kernels.build_panel(source, begin, end - begin, panel);
      source = {source.n, source.m, 0, panel, nullptr, padded(source.m), begin};
    }
    bool pending = false;
    for (Index first = begin; first < end; first += kRows) {
      if (exponentiate_rows(source, first, pending)) {
        weigh_rows(first);
        pending = true;
      }
    }
    if (!pending) return;
    for (Index j = 0; j < source.m; j += kLanes<Real>) {
      add_to_columns(group.terms + j * kRows, group.factor, group.columns + j);
      for (Index k = j; k < j + kLanes<Real>; k += kLanes<double>) {
        store(totals + k, load(totals + k) + load_as<double>(group.columns + k));
      }
      store(group.columns + j, Vec<Real>{});
    }
  }

  // Returns false if none of the rows has weight.
  bool exponentiate_rows(const CostSource& source, Index first, bool pending) {
    const double* weight = sweep.weight + first;
    const auto run = [&](bool add_previous) {
      bool safe = true;
      for (int r = 0; r < kRows; ++r) group.shift[r] = weight[r] > 0 ? group.shift[r] : -kInfinity;
      (add_previous ? kernels.exponentiate_and_add : kernels.exponentiate_only)(source, first,
                                                                                group);
      for (int r = 0; r < kRows; ++r) safe &= weight[r] == 0 || is_safe_row_sum(group.sum[r]);
      return safe;
    };
    double total_weight = 0;
    for (int r = 0; r < kRows; ++r) total_weight += weight[r];
    if (total_weight == 0) return false;
    if (sweep.guess) {
      const double sharpness = kLog2E / sweep.reg;
      for (int r = 0; r < kRows; ++r) group.shift[r] = sweep.guess[first + r] * sharpness;
      if (run(pending)) return true;
      pending = false;
    }
    kernels.shift(source, first, group);
    run(pending);
    return true;
  }

  void weigh_rows(Index first) {
    const Index m = kernels.source.m;
    Vec<Real> dots[kRows] = {};
    if (sweep.kind == SweepKind::kProduct) {
      for (Index j = 0; j < m; j += kLanes<Real>) {
        const Real* terms = group.terms + j * kRows;
        for (int r = 0; r < kRows; ++r) dots[r] += load(terms + r * kLanes<Real>) * load(probe + j);
      }
    } else if (sweep.kind == SweepKind::kSquares) {
      for (Index k = 0; k < groups(m, kLanes<Real>) * kLanes<Real> * kRows; k += kLanes<Real>) {
        store(group.terms + k, load(group.terms + k) * load(group.terms + k));
      }
    }
    for (int r = 0; r < kRows; ++r) {
      const Index row = first + r;
      group.factor[r] = 0;
      if (sweep.weight[row] == 0) continue;
      const double share = 1.0 / group.sum[r];
      if (sweep.kind == SweepKind::kMarginal) {
        sweep.softmin[row] = sweep.reg * (group.shift[r] * (1 / kLog2E) + log(share));
        group.factor[r] = sweep.row_mass(row, sweep.softmin[row]) * share;
      } else {
        const double dot = sweep.kind == SweepKind::kProduct ? sum_lanes(dots[r]) : 1;
        group.factor[r] = sweep.row_mass(row, sweep.guess[row]) * share * share * dot;
      }
    }
  }
};

}  // namespace
}  // namespace fastot
