// One exact problem from its inputs to its outputs: all that comes before and after the simplex.
#pragma once

#include "kernels/assignment.hpp"
#include "kernels/entropic.hpp"
#include "kernels/simplex.hpp"

namespace fastot {
namespace {

// Solves any problem at reg 0 with one team.
class ExactSolver {
 public:
  ExactSolver(CpuTeam& team, Index)
      : team_(team), quiet_{team.monitor, team.threads, false}, rough_(quiet_, 0) {}

  Survey inspect(const SolveJob& job, Index problem) {
    if (!load(job, problem)) return {Status::kBadInput, false, 0, 0, 0};
    if (!cost_.given()) return survey_clouds(team_, cost_, a_, b_);
    return survey_given(cost_);
  }

  // `survey` is from an earlier inspection, or null.
  Verdict solve(const SolveJob& job, Index problem, const Survey* earlier) {
    const KeepDenormals keep;  // A cost of 0 that is marked with its column is one.
    Survey survey = earlier ? *earlier : inspect(job, problem);
    if (earlier) load(job, problem);
    if (survey.status != Status::kOk) return {survey.status, false, 0};
    // Rows are priced with vectors and pick their own columns, so they are the longer side.
    flipped_ = cost_.m > 2 * cost_.n;
    const bool was_given = cost_.given();
    if (flipped_) exchange(a_, b_), cost_ = cost_.swapped();
    const Index n = cost_.n, m = cost_.m;
    const bool copies = !was_given || flipped_ || m < 64;
    double* matrix = nullptr;
    Simplex simplex = with_scratch(simplex_memory_, [&](Arena& arena) {
      matrix = arena.take(copies ? groups(n, kRows) * kRows * padded(m) : 0);
      supply_ = arena.take<Flow>(padded(m) + n);
      left_ = arena.take<Flow>(padded(m) + n);
      potential_ = arena.take(padded(m) + padded(n));
      return Simplex(team_, arena, n, m);
    });
    if (copies) {
      build_matrix(team_, cost_, matrix);
      cost_ = given_cost({reinterpret_cast<char*>(matrix), false, padded(m), 1}, n, m);
      if (!was_given) survey = survey_given(cost_);
    }
    if (survey.lowest < -kDearest) return {Status::kBadInput, false, 0};
    simplex.cost = {cost_.matrix, n, m, copies ? padded(m) : m};
    if (survey.has_forbidden &&
        (has_stranded(cost_, a_, b_) || has_stranded(cost_.swapped(), b_, a_)))
      return {Status::kInfeasible, false, 0};

    const bool is_assignment =
        count_out_supplies() && job.max_iter >= n && n * m <= Assignment::kMostEntries;
    guess_prices(job, problem, simplex.tree.price);
    if (is_assignment) {
      auto assignment =
          with_scratch(scratch_, [&](Arena& arena) { return Assignment(arena, n, m); });
      const bool is_solved = assignment.solve(simplex.cost, supply_, simplex.tree, team_.monitor);
      simplex.pivots = assignment.paths;
      if (is_solved) return finish(job, problem, simplex, true);
    }
    // No cycle of allowed arcs outweighs one arc of this cost.
    const double size = larger(fabs(survey.highest), fabs(survey.lowest));
    const double prohibitive = smaller(8.0 * (n + m) * (size > 0 ? size : 1), kDearest);
    simplex.ceiling = prohibitive;
    __builtin_memcpy(left_, supply_, (padded(m) + n) * sizeof(Flow));
    simplex.plant(left_);
    const bool is_optimal = optimise(simplex, prohibitive, survey.lowest, job.max_iter);
    return finish(job, problem, simplex, is_optimal);
  }

 private:
  static constexpr double kDearest = 1e290;  // Sums of costs must not overflow.

  bool load(const SolveJob& job, Index problem) {
    with_scratch(input_memory_, [&](Arena& arena) {
      a_.reserve(arena, job.problems.n);
      b_.reserve(arena, job.problems.m);
      cost_.reserve(arena, job.problems);
      return 0;
    });
    return load_weights(team_, job.problems, problem, a_, b_) &&
           cost_.load(team_, job.problems, problem, a_, b_);
  }

  Survey survey_given(const ExactCost& cost) {
    return cost.matrix.single ? survey_matrix<float>(team_, cost, a_, b_, scratch_)
                              : survey_matrix<double>(team_, cost, a_, b_, scratch_);
  }

  static bool has_stranded(const ExactCost& cost, const Weights& a, const Weights& b) {
    for (Index i = 0; i < cost.n; ++i) {
      Index j = 0;
      while (j < cost.m && !(b.weight[j] > 0 && read(cost.matrix, i, j) < kInfinity)) ++j;
      if (j == cost.m && a.weight[i] > 0) return true;
    }
    return false;
  }

  // The number of points with weight if they all have the same, and otherwise 0.
  static Index equal_count(const Weights& side) {
    Index count = 0;
    double share = 0;
    for (Index i = 0; i < side.size; ++i) {
      if (side.weight[i] == 0) continue;
      if (count++ > 0 && side.weight[i] != share) return 0;
      share = side.weight[i];
    }
    return count;
  }

  // Weights become whole parts of about 2^61, so that ties between flows are exact. Equal weights
  // stay equal. Returns whether both sides have as many such, which makes the plan a permutation.
  bool count_out_supplies() {
    const Weights* sides[] = {&b_, &a_};
    Flow* supplies[] = {supply_, supply_ + padded(b_.size)};
    const Index equal[] = {equal_count(b_), equal_count(a_)};
    const Flow unit = larger<Flow>(equal[0], 1) * larger<Flow>(equal[1], 1);
    total_ = (Flow{1} << 61) / unit * unit;
    Flow sums[2] = {}, *largest[2] = {supplies[0], supplies[1]};
    for (int s = 0; s < 2; ++s) {
      const Flow share = equal[s] ? total_ / equal[s] : 0;
      for (Index i = 0; i < sides[s]->size; ++i) {
        const double weight = sides[s]->weight[i];
        const Flow supply = share ? (weight > 0) * share : static_cast<Flow>(weight * total_);
        sums[s] += supplies[s][i] = supply;
        if (supply > *largest[s]) largest[s] = supplies[s] + i;
      }
    }
    for (Index j = b_.size; j < padded(b_.size); ++j) supply_[j] = 0;
    const int uneven = equal[0] ? 1 : 0;
    const Flow excess = sums[uneven] - sums[1 - uneven];
    *largest[uneven] -= excess;
    dust_ = larger(total_ >> 50, 2 * magnitude(excess));
    return equal[0] > 0 && equal[0] == equal[1];
  }

  // The typical size of what a plan can gain by swapping two pairs. It ignores outliers, and any
  // constant in a row or a column.
  double typical_gain() const {
    double gains[31];
    const int samples = cost_.n * cost_.m <= 32 * 32 ? 7 : 31;
    int count = 0;
    std::uint64_t state = 1;
    const auto draw = [&](Index size) {
      state = state * 6364136223846793005u + 1442695040888963407u;
      return static_cast<Index>((state >> 32) * size >> 32);
    };
    for (int tries = 0; tries < 64 * samples && count < samples; ++tries) {
      const Index i = draw(cost_.n), k = draw(cost_.n), j = draw(cost_.m), l = draw(cost_.m);
      if (a_.weight[i] == 0 || a_.weight[k] == 0 || b_.weight[j] == 0 || b_.weight[l] == 0)
        continue;
      const View& c = cost_.matrix;
      const double gain = fabs((read(c, i, j) - read(c, i, l)) - (read(c, k, j) - read(c, k, l)));
      if (!(gain > 0 && gain < kDearest)) continue;
      int place = count++;
      for (; place > 0 && gains[place - 1] > gain; --place) gains[place] = gains[place - 1];
      gains[place] = gain;
    }
    return count > 0 ? gains[count / 2] : 0;
  }

  // Any prices will do, but those of a rough entropic solve save most of the pivots.
  void guess_prices(const SolveJob& job, Index problem, double* price) {
    const Index n = cost_.n, m = cost_.m;
    double *g = potential_, *f = g + padded(m);
    team_.each(padded(m), [&](SimdLanes at) { at.set(g, Doubles{}); });
    if (job.init.view.data && !flipped_) {
      const View init = view_of(job.init, job.problems.batch, problem);
      team_.each(padded(m), [&](SimdLanes at) { at.set(g, at.read(init, m)); });
    } else if (const double gain = n * m >= 128 ? typical_gain() : 0; gain > 0) {
      if (fits_scaling(n, m)) {
        scale_kernel<float>(team_, cost_, a_, b_, gain * 0.08, 0.02, 24, g, scratch_);
      } else {
        Scalars scalars;
        SolveJob rough{};
        direct_outputs(rough, &scalars, f, g);
        rough.problems = one_problem(Metric::kGiven, n, m, 0, cost_.matrix, {}, view_of(a_.weight),
                                     view_of(b_.weight), gain * 0.015);
        rough.single = true;
        rough.tol = rough.accuracy = 0.01;
        rough.max_iter = 40;
        rough_.solve(rough, 0, nullptr);
      }
    }
    team_.each(padded(m), [&](SimdLanes at) {
      at.set(price, magnitude(at(g)) < kDearest ? -at(g) : Doubles{});
    });
  }

  // The weights' rounding leaves specks of flow, which are no part of the plan.
  bool is_dust(const SpanningTree& tree, Node node) const {
    const Flow flow = tree.flow[node];
    return flow <= dust_ && flow <= smaller(supply_[node], supply_[tree.parent[node]]) >> 10;
  }

  // An arc without flow passes its cost on to the prices, and a cost of 1e30 would leave them no
  // digits. So such arcs are made cheaper. That changes nothing so long as they stay empty.
  bool optimise(Simplex& simplex, double prohibitive, double lowest, Index limit) const {
    const SpanningTree& tree = simplex.tree;
    for (double last_size = kInfinity; simplex.optimise(limit);) {
      double size = larger(-lowest, 0.0), scale = 0;
      bool uses_cheapened = false;
      for (Node p = 1; p < tree.count; ++p) {
        const Node node = tree.order[p];
        scale = larger(scale, fabs(tree.price[node]));
        if (is_dust(tree, node)) continue;
        const double cost = simplex.arc_cost(node);
        uses_cheapened |= cost > simplex.ceiling;
        size = larger(size, cost);
      }
      if (uses_cheapened && simplex.ceiling < prohibitive) {
        simplex.ceiling = smaller(16 * simplex.ceiling, prohibitive);
      } else if (!uses_cheapened && scale > 4096 * size && size < last_size / 2) {
        simplex.ceiling = 16 * (last_size = size);
      } else {
        return true;
      }
    }
    return false;
  }

  Verdict finish(const SolveJob& job, Index problem, const Simplex& simplex, bool is_optimal) {
    const SpanningTree& tree = simplex.tree;
    const Index n = cost_.n, m = cost_.m, first_row = tree.first_row;
    // Where the caller's results hold each node, and the number by which they know it.
    const auto number = [&](Node node) { return tree.is_row(node) ? node - first_row : node; };
    const auto slot = [&](Node node) {
      return problem * (n + m) + number(node) +
             (tree.is_row(node) == flipped_ ? job.problems.n : 0);
    };
    const double unit = a_.mass / total_;
    double value = 0;
    Flow lost = 0;
    for (Node p = 0; p < tree.count; ++p) {
      const Node node = tree.order[p], parent = tree.parent[node];
      if (parent < 0) {
        if (job.flows) job.flows[slot(node)] = 0, job.partners[slot(node)] = -1;
        continue;
      }
      const Flow flow = tree.flow[node];
      const double cost = simplex.arc_cost(node);
      // A leaf carries its own weight, with digits that its supply may lack.
      const double mass = tree.size[node] > 1 || flow == 0
                              ? flow * unit
                              : a_.mass * (tree.is_row(node) ? a_ : b_).weight[number(node)];
      const bool is_lost = is_dust(tree, node) || cost == kInfinity;
      if (!is_lost && cost > kDearest && is_optimal) return {Status::kBadInput, false, 0};
      is_lost ? void(lost += flow) : void(value += mass * cost);
      if (!job.flows) continue;
      job.flows[slot(node)] = is_lost ? 0 : mass;
      job.partners[slot(node)] = cost < kInfinity ? number(parent) : -1;
    }
    const double error = 2.0 * lost / total_;
    if (is_optimal && error > job.accuracy) return {Status::kInfeasible, false, 0};
    write(job.value, 0, problem, value);
    write(job.mass, 0, problem, a_.mass);
    write(job.error, 0, problem, error);
    job.n_iter[problem] = simplex.pivots;
    job.converged[problem] = is_optimal;
    if (job.flows) store_potentials(job, problem, simplex, slot);
    return {Status::kOk, is_optimal, error};
  }

  // A point without weight gets the potential and the partner that a speck of mass there would.
  template <class Slot>
  void store_potentials(const SolveJob& job, Index problem, const Simplex& simplex, Slot slot) {
    const Index n = cost_.n, m = cost_.m, first_row = simplex.tree.first_row;
    const double* price = simplex.tree.price;
    double *f = job.f + problem * job.problems.n, *g = job.g + problem * job.problems.m;
    if (flipped_) exchange(f, g);
    const auto attach = [&](Node node, PricedColumn best) {
      job.flows[slot(node)] = 0;
      job.partners[slot(node)] = best.cost < kInfinity ? best.column : -1;
      return best.cost < kInfinity ? best.cost : 0;
    };
    double shift = 0;
    for (Index i = 0; i < n; ++i) {
      const Node row = first_row + i;
      f[i] = supply_[row] > 0 ? price[row] : attach(row, simplex.cost.cheapest(i, price));
      if (supply_[row] > 0) shift += a_.weight[i] * f[i] / 2;
    }
    for (Index j = 0; j < m; ++j) {
      PricedColumn best{kInfinity, 0};
      for (Index i = 0; i < n && supply_[j] == 0; ++i) {
        const double cost = simplex.cost.at(i, j) - f[i];
        if (a_.weight[i] > 0 && cost < best.cost) best = {cost, i};
      }
      g[j] = supply_[j] > 0 ? -price[j] : attach(j, best);
      if (supply_[j] > 0) shift -= b_.weight[j] * g[j] / 2;
    }
    for (Index i = 0; i < n; ++i) f[i] -= shift;
    for (Index j = 0; j < m; ++j) g[j] += shift;
  }

  CpuTeam& team_;
  CpuTeam quiet_;  // Its steps are not progress.
  EntropicSolver rough_;
  Memory input_memory_, simplex_memory_, scratch_;
  Weights a_, b_;
  ExactCost cost_;
  bool flipped_;
  Flow *supply_, *left_;  // By node.
  Flow total_, dust_;
  double* potential_;
};

}  // namespace
}  // namespace fastot
