// Spreads transport work over threads: by rows for large problems, by problems for a batch.
#include "kernels/geometry.hpp"
#include "kernels/kernels.hpp"
#include "solver/multiscale.hpp"
#include "solver/plan.hpp"
#include "solver/solution.hpp"

namespace fastot {
namespace {

struct Layout {
  int outer, inner;  // Threads over problems, and within one.
  Index run;         // Problems that a thread takes at a time.
};

Layout lay_out(const Problems& problems) {
  const Index count = problems.batch.count;
  const double entries = static_cast<double>(padded(problems.n)) * padded(problems.m);
  const double work = entries * (1 + problems.d / 16);
  const int inner = threads_for(work), outer = threads_for(8 * work * count);
  // A problem per thread needs no synchronisation, but its last round leaves threads idle.
  const bool even = count % outer == 0 || count >= 4 * outer;
  if (count < 2 || (inner > 1 && (inner >= count || !even)) || entries > 1 << 24)
    return {1, inner, 1};
  const int threads = static_cast<int>(smaller<Index>(outer, count));
  return {threads, 1, larger<Index>(1, smaller<Index>(count / (16 * threads), 32))};
}

// Calls start(team, visit) on each thread, where visit(f) calls f(problem) -> Verdict for the
// problems that fall to that thread. A refusal ends the batch.
template <class Start>
Summary for_problems(const Problems& problems, Monitor& monitor, Start start) {
  const Layout layout = lay_out(problems);
  const Index count = problems.batch.count;
  Memory memory;
  auto* summaries = reinterpret_cast<Summary*>(memory.reserve(layout.outer * sizeof(Summary)));
  Index next = 0;
  parallel_tasks(layout.outer, layout.outer, monitor, [&](int, Index thread) {
    CpuTeam team{monitor, layout.inner, count == 1};
    Summary summary{};
    start(team, layout, [&](auto f) {
      for (Index first;
           (first = __atomic_fetch_add(&next, layout.run, __ATOMIC_RELAXED)) < count;) {
        const Index end = smaller(first + layout.run, count);
        for (Index problem = first; problem < end; ++problem) tally(summary, problem, f(problem));
        if (summary.status != Status::kOk) __atomic_store_n(&next, count, __ATOMIC_RELAXED);
        if (count > 1) monitor.poll();
      }
    });
    summaries[thread] = summary;
  });
  for (int thread = 1; thread < layout.outer; ++thread) merge(summaries[0], summaries[thread]);
  return summaries[0];
}

constexpr Index kSmallestMultiscale = 1500;

// Solves any of a job's problems with one team.
class TeamSolver {
 public:
  TeamSolver(CpuTeam& team, const SolveJob& job, Index budget)
      : team_(team),
        job_(job),
        geometry_(team, budget, job.ordered),
        solver_(with_scratch(memory_, [&](Arena& arena) {
          return Solver<CpuTeam, CpuGeometry>(team, geometry_, arena, job);
        })) {}

  Survey inspect(Index problem) { return solver_.inspect(problem); }

  // `survey` is from an earlier inspection, or null.
  Verdict solve(Index problem, const Survey* survey) {
    if (Multiscale::suits(job_, kSmallestMultiscale)) return solve_by_scales(problem);
    if (!survey) return solver_.solve(problem, solver_.inspect(problem));
    solver_.load(problem);
    return solver_.solve(problem, *survey);
  }

 private:
  Verdict solve_by_scales(Index problem) {
    Memory memory;
    auto scales = with_scratch(memory, [&](Arena& arena) { return Multiscale(arena, job_); });
    return scales.run(team_, problem, [&](const SolveJob& part) {
      const int threads = threads_for(static_cast<double>(part.problems.n) * part.problems.m);
      const bool is_ours = part.n_iter == job_.n_iter + problem;
      CpuTeam team{team_.monitor, smaller(threads, team_.threads), team_.counts_steps && is_ours};
      Summary summary{};
      tally(summary, 0, TeamSolver(team, part, 0).solve(0, nullptr));
      return summary;
    });
  }

  CpuTeam& team_;
  const SolveJob& job_;
  CpuGeometry geometry_;
  Memory memory_;
  Solver<CpuTeam, CpuGeometry> solver_;
};

template <class F>
Summary with_solvers(const SolveJob& job, Monitor& monitor, F f) {
  return for_problems(job.problems, monitor, [&](CpuTeam& team, const Layout& layout, auto visit) {
    TeamSolver solver(team, job, job.memory_budget / layout.outer);
    visit([&](Index problem) { return f(solver, problem); });
  });
}

Summary solve(const SolveJob& job, Monitor& monitor) {
  const Index count = job.problems.batch.count;
  if (count == 1) {
    return with_solvers(job, monitor,
                        [](TeamSolver& solver, Index) { return solver.solve(0, nullptr); });
  }
  // Bad input anywhere in a batch is refused before any problem is solved.
  Memory memory;
  auto* surveys = reinterpret_cast<Survey*>(memory.reserve(count * sizeof(Survey)));
  const Summary checked = with_solvers(job, monitor, [&](TeamSolver& solver, Index problem) {
    surveys[problem] = solver.inspect(problem);
    return Verdict{surveys[problem].status, true, 0};
  });
  if (checked.status != Status::kOk) return checked;
  return with_solvers(job, monitor, [&](TeamSolver& solver, Index problem) {
    const Verdict verdict = solver.solve(problem, surveys + problem);
    monitor.advance(1);
    return verdict;
  });
}

Summary read_plan(const PlanJob& job, Monitor& monitor) {
  return for_problems(job.problems, monitor, [&](CpuTeam& team, const Layout&, auto visit) {
    Memory memory;
    auto reader =
        with_scratch(memory, [&](Arena& arena) { return PlanReader<CpuTeam>(team, arena, job); });
    const auto rows = [&](const PlanRows& plan) { read_rows(team, plan); };
    visit([&](Index problem) { return Verdict{reader.run(problem, rows), true, 0}; });
  });
}

}  // namespace

const TransportKernels FASTOT_ISA::kTransport{solve, read_plan};

}  // namespace fastot
