// Reads a plan by panels of rows, where its points or its operand have many coordinates.
//
// A panel first holds its rows' costs, and then their terms, which multiply the other side block by
// block. Gradients sum differences of coordinates, so nothing cancels far from the origin.
#pragma once

#include "kernels/wide_costs.hpp"
#include "solver/plan.hpp"

namespace fastot {
namespace {

// sums[r] += sum_p weights[r][p] f(x[r], y[p]) for kRows rows and `length` coordinates, where f is
// the metric's slope, or y itself for Metric::kGiven.
template <Metric kMetric>
void add_weighted(const double* weights, Index weight_stride, const double* x, const double* y,
                  Index count, Index length, Index stride, double* sums) {
  constexpr int kWide = 2;
  for (Index k = 0; k < length; k += kWide * kLanes<double>) {
    Doubles total[kRows * kWide] = {};
    const auto place = [&](int entry) {
      return entry / kWide * stride + k + entry % kWide * kLanes<double>;
    };
    for (Index p = 0; p < count; ++p) {
#pragma GCC unroll 8
      for (int entry = 0; entry < kRows * kWide; ++entry) {
        Doubles term = load(y + p * stride + place(entry % kWide));
        if constexpr (kMetric != Metric::kGiven)
          term = slope_of(kMetric, SimdLanes{}, load(x + place(entry)) - term);
        total[entry] += weights[entry / kWide * weight_stride + p] * term;
      }
    }
    for (int entry = 0; entry < kRows * kWide; ++entry)
      store(sums + place(entry), load(sums + place(entry)) + total[entry]);
  }
}

class PanelReader {
 public:
  static bool suits(const PlanJob& job) {
    return job.op != PlanOp::kWeightGradient && (is_wide(job.problems) || has_wide_operand(job));
  }

  PanelReader(CpuTeam& team, Arena& arena, const PlanJob& job)
      : team_(team),
        job_(job),
        reader_(team, arena, job, {!is_wide(job.problems), !has_wide_operand(job)}),
        costs_(arena, job.problems) {
    columns_ = padded(length_of(job));
    const Index fitting = larger<Index>(kPanelEntries / columns_, 16);
    height_ = smaller(smaller(fitting, kBlockPoints), groups(rows_of(job), team.threads));
    height_ = groups(height_, kRows) * kRows;
    operand_ = {{}, length_of(job), job.width, nullptr};
    Arena measure{nullptr, 0};
    Scratch(measure, *this);
    scratch_bytes_ = measure.used;
    scratch_ = arena.take<char>(team.threads * scratch_bytes_);
  }

  // Returns false if the input is bad or extreme, which is for PlanReader to judge.
  bool run(Index problem) {
    if (is_wide(job_.problems) && !costs_.bind(team_, job_.problems, problem, true)) return false;
    operand_.points = view_of(job_.values, job_.problems.batch, problem);
    const bool is_checked = is_wide(job_.problems) && is_same(operand_, costs_.y);
    if (has_wide_operand(job_) && !is_checked && !operand_.measure(team_, {})) return false;
    WideCosts costs = costs_;
    if (job_.transposed) exchange(costs.x, costs.y);
    return Status::kOk == reader_.run(problem, [&](const PlanRows& plan) {
      const Index panels = groups(plan.cost.n, height_);
      parallel_tasks(panels, team_.threads, team_.monitor, [&](int slot, Index panel) {
        if (panels > 1) team_.monitor.poll();
        read_panel(plan, costs, slot, panel * height_);
      });
    });
  }

 private:
  static constexpr Index kPanelEntries = 1 << 19;

  struct Scratch {
    CostBlock<double> block;
    double *panel, *sums;

    Scratch(Arena& arena, const PanelReader& reader)
        : block(arena, reader.widest(reader.height_), reader.widest(reader.columns_)),
          panel(arena.take(reader.height_ * reader.columns_)),
          sums(arena.take(reader.widest(reader.height_).block_size())) {}
  };

  static bool has_wide_operand(const PlanJob& job) {
    return PlanRows::has_operand(job.op) && job.width > 8;
  }

  static bool is_same(const WideCloud& p, const WideCloud& q) {
    return p.points.data == q.points.data && p.points.single == q.points.single &&
           p.size == q.size && p.d == q.d && p.points.row_stride == q.points.row_stride &&
           p.points.column_stride == q.points.column_stride;
  }

  // Calls f(scratch, k) for every k below `count`: on this slot, or on all if one panel has them.
  template <class F>
  void spread(int slot, Index count, F f) const {
    const bool is_alone = rows_of(job_) <= height_;
    parallel_tasks(count, is_alone ? team_.threads : 1, team_.monitor,
                   [&](int other, Index k) { f(scratch_of(is_alone ? other : slot), k); });
  }

  Scratch scratch_of(int slot) const {
    Arena arena{scratch_ + slot * scratch_bytes_, 0};
    return Scratch(arena, *this);
  }

  WideCloud widest(Index size) const {
    return {{}, size, larger(job_.problems.d, has_wide_operand(job_) ? job_.width : 0), nullptr};
  }

  void read_panel(const PlanRows& plan, const WideCosts& costs, int slot, Index first) const {
    double* panel = scratch_of(slot).panel;
    const Index count = smaller(height_, plan.cost.n - first), m = plan.cost.m;
    const bool builds = is_wide(job_.problems), multiplies = has_wide_operand(job_);
    spread(slot, builds ? groups(m, kBlockPoints) : 0, [&](const Scratch& own, Index block) {
      const Index j = block * kBlockPoints;
      costs.write_block(own.block, first, count, j, smaller(kBlockPoints, m - j), panel + j,
                        columns_);
    });
    const ExactCost built =
        given_cost({reinterpret_cast<char*>(panel), false, columns_, 1}, count, m);
    SimdWorker worker;
    PlanRows::Group row_groups[kBlockPoints / kRows];
    Totals<kRows> mean_costs[kBlockPoints / kRows] = {};
    for (Index r = 0; r < count; r += kRows) {
      const auto& rows = row_groups[r / kRows] =
          plan.open(worker, slot, first + r, builds ? built : plan.cost, builds ? r : first + r);
      if (plan.is_gradient()) {
        mean_costs[r / kRows] = plan.prepare_gradient(worker, rows);
      } else if (!multiplies) {
        plan.finish(worker, rows);
        continue;
      }
      __builtin_memcpy(panel + r * columns_, rows.terms, kRows * columns_ * sizeof(double));
    }
    if (!plan.is_gradient() && !multiplies) return;

    const WideCloud& other = multiplies ? operand_ : costs.y;
    spread(slot, groups(other.d, kBlockRun), [&](const Scratch& own, Index run) {
      const Index begin = run * kBlockRun;
      if (!multiplies) costs.x.copy(first, count, begin, own.block.x);
      sum_run(own, panel, multiplies ? Metric::kGiven : costs.metric, other, count, begin);
      const Index length = smaller(kBlockRun, other.d - begin);
      for (Index r = 0; r < count; ++r) {
        const PlanRows::Group& rows = row_groups[r / kRows];
        const View out = advanced(row_of(plan.out, first + r), begin);
        const double factor = !multiplies && costs.x.factors ? costs.x.factors[first + r] : 0;
        worker.each(length, [&](SimdLanes at) {
          const Doubles mean = rows.share[r % kRows] * at(own.sums + r * other.stride());
          const Doubles x = factor ? at(own.block.x + r * other.stride()) : Doubles{};
          at.write(out, length,
                   plan.from_mean(mean, rows.mass[r % kRows], mean_costs[r / kRows][r % kRows], x,
                                  factor));
        });
      }
    });
  }

  void sum_run(const Scratch& own, const double* panel, Metric metric, const WideCloud& other,
               Index count, Index begin) const {
    const auto add = metric == Metric::kGiven       ? add_weighted<Metric::kGiven>
                     : metric == Metric::kCityblock ? add_weighted<Metric::kCityblock>
                                                    : add_weighted<Metric::kSquaredEuclidean>;
    const Index stride = other.stride(), length = smaller(kBlockRun, other.d - begin);
    __builtin_memset(own.sums, 0, groups(count, kRows) * kRows * stride * sizeof(double));
    for (Index j = 0; j < other.size; j += kBlockPoints) {
      const Index points = smaller(kBlockPoints, other.size - j);
      other.copy(j, points, begin, own.block.y);
      for (Index r = 0; r < count; r += kRows) {
        add(panel + r * columns_ + j, columns_, own.block.x + r * stride, own.block.y, points,
            length, stride, own.sums + r * stride);
      }
    }
  }

  CpuTeam& team_;
  const PlanJob& job_;
  PlanReader<CpuTeam> reader_;
  WideCosts costs_;
  WideCloud operand_;
  Index columns_, height_, scratch_bytes_;
  char* scratch_;
};

}  // namespace
}  // namespace fastot
