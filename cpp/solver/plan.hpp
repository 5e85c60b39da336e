// Everything that is read off a plan, a few rows at a time and in float64.
//
// A row is held as its exponentials relative to its largest entry, with its mass apart and in logs.
// So averages and draws survive a row whose mass underflows, and memory is linear.
#pragma once

#include "solver/exact_cost.hpp"

namespace fastot {
namespace {

struct PlanRows {
  PlanOp op;
  ExactCost cost;
  Weights a, b;
  double reg;
  View f, draws, out;
  Index* indices;
  Index width;
  double *bias, *values, *row_totals;
  double* buffers;  // Per slot: kRows rows of exponentials, then kRows rows of costs.

  // A group of rows: the plan is mass[r] * share[r] * terms[r][j].
  struct Group {
    Index first;
    int count;
    double *terms, *costs;
    double share[kRows], mass[kRows];
  };

  template <class Worker>
  FASTOT_WORKER void run(Worker& worker, int slot, Index task) const {
    const Group rows = exponentiate(worker, slot, task * kRows);
    switch (op) {
      case PlanOp::kEntries: return write_entries(worker, rows);
      case PlanOp::kApply:
      case PlanOp::kAverage: return write_products(worker, rows);
      case PlanOp::kPointGradient: return write_gradient(worker, rows);
      case PlanOp::kTopK:
      case PlanOp::kSample: return write_choices(worker, rows);
      case PlanOp::kTotalCost: {
        const auto costs = mean_costs(worker, rows);
        for (int r = 0; r < rows.count && worker.leader(); ++r) {
          row_totals[rows.first + r] = rows.mass[r] > 0 ? rows.mass[r] * costs[r] : 0;
        }
        return;
      }
      default:
        for (int r = 0; r < rows.count && worker.leader(); ++r) {
          write(out, rows.first + r, 0, rows.mass[r]);
        }
    }
  }

  template <class Worker>
  FASTOT_WORKER Group exponentiate(Worker& worker, int slot, Index first) const {
    using V = typename Worker::Value;
    using At = typename Worker::Lanes;
    const Index size = padded(cost.m);
    Group rows{};
    rows.first = first;
    rows.count = static_cast<int>(smaller<Index>(kRows, cost.n - first));
    rows.terms = buffers + slot * 2 * kRows * size;
    rows.costs = rows.terms + kRows * size;
    auto peaks = worker.template max<kRows>(size, [&](At at, V* top) {
      V costs[kRows];
      cost.rows<kRows>(at, first, costs);
      for (int r = 0; r < kRows; ++r) {
        at.set(rows.costs + r * size, costs[r]);
        top[r] = larger(top[r], at(bias) - costs[r]);
      }
    });
    for (double& peak : peaks.value) peak = peak > -kInfinity ? peak : 0;
    const double sharpness = 1 / reg;
    const auto sums = worker.template sum<kRows>(size, [&](At at, V* total) {
      for (int r = 0; r < kRows; ++r) {
        const V term = at.exp((at(bias) - at(rows.costs + r * size) - peaks[r]) * sharpness);
        at.set(rows.terms + r * size, term);
        total[r] += term;
      }
    });
    for (int r = 0; r < rows.count; ++r) {
      if (!(sums[r] > 0)) continue;
      rows.share[r] = 1 / sums[r];
      if (!f.data || a.weight[first + r] == 0) continue;
      const double exponent = (read(f, 0, first + r) + peaks[r]) * sharpness;
      rows.mass[r] = sums[r] * exp(exponent + a.log_weight[first + r] + log(a.mass) + log(b.mass));
    }
    return rows;
  }

  // Each row's mean of quantity(at, r) under its own distribution.
  template <class Worker, class Quantity>
  FASTOT_WORKER Totals<kRows> means(Worker& worker, const Group& rows, Quantity quantity) const {
    using V = typename Worker::Value;
    const Index size = padded(cost.m);
    auto totals = worker.template sum<kRows>(size, [&](typename Worker::Lanes at, V* total) {
      for (int r = 0; r < kRows; ++r) total[r] += at(rows.terms + r * size) * quantity(at, r);
    });
    for (int r = 0; r < kRows; ++r) totals.value[r] *= rows.share[r];
    return totals;
  }

  template <class Worker>
  FASTOT_WORKER Totals<kRows> mean_costs(Worker& worker, const Group& rows) const {
    return means(worker, rows, [&](typename Worker::Lanes at, int r) {
      const auto costs = at(rows.costs + r * padded(cost.m));
      return costs < kInfinity ? costs : at.all(0);
    });
  }

  template <class Worker>
  FASTOT_WORKER void write_entries(Worker& worker, const Group& rows) const {
    for (int r = 0; r < rows.count; ++r) {
      const View row = row_of(out, rows.first + r);
      const double* terms = rows.terms + r * padded(cost.m);
      const double factor = rows.mass[r] * rows.share[r];
      worker.each(cost.m,
                  [&](typename Worker::Lanes at) { at.write(row, cost.m, factor * at(terms)); });
    }
  }

  template <class Worker>
  FASTOT_WORKER void write_products(Worker& worker, const Group& rows) const {
    using At = typename Worker::Lanes;
    for (Index k = 0; k < width; ++k) {
      const auto mean = means(worker, rows, [&](At at, int) {
        return At{packed_offset(at.first, width)}(values + k * kPadding);
      });
      for (int r = 0; r < rows.count && worker.leader(); ++r) {
        write(out, rows.first + r, k, op == PlanOp::kApply ? rows.mass[r] * mean[r] : mean[r]);
      }
    }
  }

  // By the envelope theorem: the plan-weighted sum of the cost's gradients. At a kink it is 0.
  template <class Worker>
  FASTOT_WORKER void write_gradient(Worker& worker, const Group& rows) const {
    using V = typename Worker::Value;
    using At = typename Worker::Lanes;
    const Index size = padded(cost.m);
    const Metric metric = cost.metric;
    const auto costs = metric == Metric::kCosine ? mean_costs(worker, rows) : Totals<kRows>{};
    if (metric == Metric::kEuclidean) {
      worker.each(kRows * size, [&](At at) {
        at.set(rows.terms, at(rows.costs) > 0 ? at(rows.terms) / at(rows.costs) : V{});
      });
    }
    for (Index k = 0; k < cost.d; ++k) {
      const double* x = cost.x + packed_offset(rows.first, cost.d) + k * kPadding;
      const auto mean = means(worker, rows, [&](At at, int r) {
        const V difference = x[r] - At{packed_offset(at.first, cost.d)}(cost.y + k * kPadding);
        if (metric != Metric::kCityblock) return difference;
        return (difference > 0 ? at.all(1) : V{}) - (difference < 0 ? at.all(1) : V{});
      });
      for (int r = 0; r < rows.count && worker.leader(); ++r) {
        double slope = metric == Metric::kSquaredEuclidean ? 2 * mean[r] : mean[r];
        if (metric == Metric::kCosine) {
          slope = 2 * (mean[r] - x[r] * costs[r]) * cost.x_factors[rows.first + r];
        }
        write(out, rows.first + r, k, rows.mass[r] > 0 ? rows.mass[r] * slope : 0);
      }
    }
  }

  template <class Worker>
  FASTOT_WORKER void write_choices(Worker& worker, const Group& rows) const {
    using At = typename Worker::Lanes;
    for (int r = 0; r < rows.count; ++r) {
      const Index row = rows.first + r;
      const double* terms = rows.terms + r * padded(cost.m);
      Index* chosen = indices + row * width;
      if (op == PlanOp::kSample) {
        const Index target =
            rows.share[r] > 0 ? locate(worker, terms, read(draws, 0, row) / rows.share[r]) : -1;
        if (worker.leader()) *chosen = target;
        continue;
      }
      // Ranked by exponent, so that entries that underflow still come in the right order.
      double* scores = rows.costs + r * padded(cost.m);
      worker.each(cost.m, [&](At at) { at.set(scores, at(bias) - at(scores)); });
      worker.rank(scores, cost.m, width, chosen);
      for (Index k = 0; k < width && worker.leader(); ++k) {
        write(out, row, k, rows.mass[r] * rows.share[r] * terms[chosen[k]]);
      }
    }
  }

  // The entry in which the running sum passes `level`, by bisection. It is never a zero.
  template <class Worker>
  FASTOT_WORKER Index locate(Worker& worker, const double* terms, double level) const {
    using V = typename Worker::Value;
    Index begin = 0, count = padded(cost.m);
    while (count > kPadding) {
      const Index half = padded(count / 2);
      const auto sums = worker.template sum<2>(count, [&](typename Worker::Lanes at, V* total) {
        total[0] += at.below(half) ? at(terms + begin) : V{};
        total[1] += at.below(half) ? V{} : at(terms + begin);
      });
      const bool lower = level < sums[0] || sums[1] == 0;
      if (!lower) level -= sums[0], begin += half;
      count = lower ? half : count - half;
    }
    Index found = begin;
    for (Index j = begin; j < begin + count && level >= 0; ++j) {
      if (terms[j] > 0) found = j;
      level -= terms[j];
    }
    return found;
  }
};

template <class Team>
struct PlanReader {
  using V = typename Team::Value;
  using At = typename Team::Lanes;

  Team& team;
  const PlanJob& job;
  PlanRows plan;

  FASTOT_LAYOUT PlanReader(Team& team, Arena& arena, const PlanJob& job) : team(team), job(job) {
    const Problems& problems = job.problems;
    const Index rows = padded(job.transposed ? problems.m : problems.n);
    const Index columns = padded(job.transposed ? problems.n : problems.m);
    plan.op = job.op;
    plan.reg = problems.reg;
    plan.width = job.width;
    plan.a.reserve(arena, problems.n);
    plan.b.reserve(arena, problems.m);
    plan.cost.reserve(arena, problems);
    plan.bias = arena.take(columns);
    plan.row_totals = arena.take(rows);
    plan.values = arena.take(has_operand() ? columns * job.width : 0);
    plan.buffers = arena.take(team.slots() * 2 * kRows * columns);
  }

  FASTOT_LAYOUT bool has_operand() const {
    return job.op == PlanOp::kApply || job.op == PlanOp::kAverage;
  }

  FASTOT_DRIVER Status run(Index problem) {
    const Problems& problems = job.problems;
    PlanRows p = plan;
    if (!load_weights(team, problems, problem, p.a, p.b) ||
        !p.cost.load(team, problems, problem, p.a, p.b)) {
      return Status::kBadInput;
    }
    View g = view_of(job.g, problems.batch, problem);
    p.f = view_of(job.f, problems.batch, problem);
    if (job.transposed) {
      exchange(p.a, p.b);
      exchange(p.f, g);
      p.cost = p.cost.swapped();
    }
    const Index entries = job.op == PlanOp::kTotalCost ? 1 : p.cost.n * job.width;
    p.out = advanced(job.out, problem * entries);
    p.indices = job.indices ? job.indices + problem * entries : nullptr;
    p.draws = view_of(job.values, problems.batch, problem);
    if (has_operand() && !pack(team, p.draws, p.cost.m, job.width, p.values)) {
      return Status::kBadInput;
    }
    if (job.op == PlanOp::kWeightGradient) {
      write_weight_gradient(p);
      return Status::kOk;
    }

    const Weights b = p.b;
    const double reg = p.reg;
    double* bias = p.bias;
    team.each(padded(b.size), [=]
              FASTOT_LAMBDA(At at) { at.set(bias, at.read(g, b.size) + reg * at(b.log_weight)); });
    team.tasks(groups(p.cost.n, kRows),
               [=] FASTOT_LAMBDA(typename Team::Worker& worker, int slot, Index task) {
                 p.run(worker, slot, task);
               });
    if (job.op == PlanOp::kTotalCost) write_total(p.row_totals, p.cost.n, p.out);
    return Status::kOk;
  }

  FASTOT_DRIVER void write_total(const double* terms, Index count, View out) {
    const double total = team.template sum<1>(count, [=] FASTOT_LAMBDA(At at, V* sum) {
      sum[0] += at.below(count) ? at(terms) : V{};
    })[0];
    team.each(1, [=] FASTOT_LAMBDA(At) { write(out, 0, 0, total); });
  }

  // d value / d a = (rho + reg) (1 - exp(-f / rho)) + reg (mass of b - 1), which for a held side
  // is f plus a constant. `normalize` adds its chain rule; a balanced gradient sums to zero.
  FASTOT_DRIVER void write_weight_gradient(const PlanRows& p) {
    const Weights a = p.a;
    const View f = p.f, out = transposed(p.out);
    const double rho = a.rho, reg = p.reg;
    double* slopes = p.row_totals;
    const auto sums = team.template sum<2>(padded(a.size), [=] FASTOT_LAMBDA(At at, V* total) {
      const V potential = at.read(f, a.size);
      const V slope =
          rho == kInfinity ? potential : -(rho + reg) * exp_minus_one(at, -potential / rho);
      at.set(slopes, slope);
      total[0] += slope;
      total[1] += at(a.weight) > 0 ? at(a.weight) * slope : V{};
    });
    const bool normalize = job.problems.normalize;
    double constant = a.held() && p.b.held() ? -sums[0] / a.size : reg * (p.b.mass - 1);
    if (normalize && !(a.held() && p.b.held())) constant = -sums[1];
    const double factor = normalize ? 1 / a.given_mass : 1;
    team.each(a.size, [=]
              FASTOT_LAMBDA(At at) { at.write(out, a.size, (at(slopes) + constant) * factor); });
  }
};

}  // namespace
}  // namespace fastot
