// Small and middling problems: the driver itself runs on the device, and the host waits once.
//
// A problem belongs to a group of blocks. Each block runs the whole driver on its own copy of the
// vectors, and so makes the same decisions. They divide only the sweeps, whose results they
// exchange through the group's memory.
#define FASTOT_DRIVER_ON_DEVICE

#include "half_sweeps.cuh"
#include "plan_points.cuh"
#include "solver/plan.hpp"
#include "solver/solution.hpp"
#include "survey.cuh"
#include "tiers.hpp"

namespace fastot::gpu {
namespace {

constexpr int kMostThreads = 256;

// In the host's memory, where both sides can see them while a kernel runs.
struct Signals {
  volatile Index done, cancelled;
};

struct Group {
  int size, rank;
  unsigned* arrivals;
  unsigned expected;

  __device__ void barrier() {
    __syncthreads();
    if (size == 1) return;
    expected += size;
    if (threadIdx.x == 0) {
      __threadfence();
      atomicAdd(arrivals, 1u);
      while (static_cast<int>(atomicAdd(arrivals, 0u) - expected) < 0) __nanosleep(40);
      __threadfence();
    }
    __syncthreads();
  }
};

template <class Passes>
FASTOT_STAGE void run_halves(const HalfSweeps& shared_job, Group& group) {
  const HalfSweeps job = shared_job;
  const Index row_tasks = Passes::row_tasks(job.cost.n, blockDim.x);
  for (Index task = group.rank; task < row_tasks; task += group.size) Passes::rows(job, task);
  group.barrier();
  for (Index task = group.rank; task < groups(job.cost.m, kTile); task += group.size)
    Passes::columns(job, task);
}

struct GroupGeometry {
  Group group;
  const Signals* signals;
  Index unchecked;  // Entries swept since the last look at the signals.
  Index* max_iter;  // Set to 0 to end the solve.
  ExactCost cost;
  double *shifts, *factors, *softmin, *columns;
  Survey* shares;
  int* cancelled;

  __host__ __device__ void reserve(Arena& arena, const Problems& problems) {
    shifts = arena.take(problems.n);
    factors = arena.take(problems.n);
    softmin = arena.take(padded(problems.n));
    columns = arena.take(padded(problems.m));
    shares = arena.take<Survey>(group.size);
    cancelled = arena.take<int>(1);
  }

  __device__ void bind(const ExactCost& loaded) { cost = loaded; }
  __device__ bool skips_tiles() const { return false; }
  __device__ bool skips_empty_rows() const { return cost.given() && group.size == 1; }
  __device__ double roughness() const { return rounding_growth(cost) + 0.5; }
  __device__ double offset() const { return rounding_offset(cost); }
  __device__ int scale(const Weights&, const Weights&, double, bool, double, int, double*) {
    return 0;
  }

  FASTOT_STAGE Survey survey(const Weights& a, const Weights& b) {
    BlockTeam team;
    if (!cost.given()) return survey_clouds(team, cost, a, b);
    Survey whole = survey_matrix(cost, a.weight, b.weight, group.rank, group.size);
    if (group.size == 1) return whole;
    if (threadIdx.x == 0) shares[group.rank] = whole;
    group.barrier();
    whole = shares[0];
    for (int rank = 1; rank < group.size; ++rank) whole = merged(whole, shares[rank]);
    group.barrier();
    return whole;
  }

  FASTOT_STAGE void sweep(const Sweep& sweep) {
    if (*max_iter == 0) return;
    HalfSweeps job{cost, sweep, shifts, factors, nullptr};
    const bool is_shared = group.size > 1;
    if (is_shared) {
      job.sweep.softmin = softmin;
      job.sweep.columns = columns;
      group.barrier();  // The others may still be copying the last results.
    }
    with_passes(job, [&](auto passes) { run_halves<decltype(passes)>(job, group); });
    const bool checks = (unchecked += cost.n * cost.m / group.size + (1 << 16)) > 1 << 22;
    if (checks && group.rank == 0 && threadIdx.x == 0) *cancelled = signals->cancelled != 0;
    group.barrier();
    if (checks && *cancelled) *max_iter = 0;
    if (checks) unchecked = 0;
    if (!is_shared) return;
    for (Index i = threadIdx.x; i < cost.n && sweep.kind == SweepKind::kMarginal; i += blockDim.x)
      sweep.softmin[i] = softmin[i];
    for (Index j = threadIdx.x; j < padded(cost.m); j += blockDim.x) sweep.columns[j] = columns[j];
    __syncthreads();
  }
};

struct Residents {
  Range range;
  Index batch_count;
  int group_size;
  char *block_scratch, *group_scratch;
  Index block_bytes, group_bytes;
  Counters* counters;
  unsigned* arrivals;
  Signals* signals;

  __device__ Arena own_arena() const { return {block_scratch + blockIdx.x * block_bytes, 0}; }

  __device__ void record(Index problem, const Verdict& verdict) const {
    if (threadIdx.x != 0 || blockIdx.x % group_size != 0) return;
    const Index done = static_cast<Index>(atomicAdd(&counters->done, 1ull)) + 1;
    if (done % (1 + range.count / 1024) == 0) signals->done = done;
    if (verdict.status != Status::kOk) {
      atomicMax(&counters->refusal,
                4ull * (batch_count - problem) + static_cast<int>(verdict.status));
    } else if (!verdict.converged) {
      atomicAdd(&counters->missed, 1ull);
      atomicMax(&counters->worst_error,
                static_cast<unsigned long long>(__double_as_longlong(fabs(verdict.error))));
    }
  }
};

// Lone blocks take the next problem as they become free. Groups go by turns, so that their blocks
// agree.
__device__ Index next_place(const Residents& residents, Index last) {
  if (residents.group_size > 1) return last + gridDim.x / residents.group_size;
  double place[1] = {
      threadIdx.x == 0 ? static_cast<double>(atomicAdd(&residents.counters->taken, 1ull)) : 0};
  across_block<Add>(place);
  return gridDim.x + static_cast<Index>(place[0]);
}

// `left` lists the problems to solve, or is null for the whole range.
__global__ void __launch_bounds__(kMostThreads, 2)
    solve_problems(const __grid_constant__ SolveJob given,
                   const __grid_constant__ Residents residents, const Index* left, Index count,
                   bool inspect_only) {
  SolveJob job = given;
  const int size = residents.group_size, number = blockIdx.x / size;
  BlockTeam team;
  GroupGeometry geometry{};
  geometry.group = {size, static_cast<int>(blockIdx.x % size), residents.arrivals + number, 0};
  geometry.signals = residents.signals;
  geometry.max_iter = &job.max_iter;
  Arena shared{residents.group_scratch + number * residents.group_bytes, 0},
      own = residents.own_arena();
  geometry.reserve(shared, job.problems);
  Solver<BlockTeam, GroupGeometry> solver(team, geometry, own, job);
  for (Index place = number; place < count && job.max_iter > 0;
       place = next_place(residents, place)) {
    const Index problem = left ? left[place] : residents.range.first + place;
    const Survey survey = solver.inspect(problem);
    residents.record(
        problem, inspect_only ? Verdict{survey.status, true, 0} : solver.solve(problem, survey));
  }
}

__global__ void list_left(const bool* converged, Range range, Index* left,
                          unsigned long long* count) {
  const Index place = grid_thread();
  if (place < range.count && !converged[range.first + place])
    left[atomicAdd(count, 1ull)] = range.first + place;
}

__global__ void __launch_bounds__(kMostThreads, 2)
    read_plans(const __grid_constant__ PlanJob job, const __grid_constant__ Residents residents) {
  const int size = residents.group_size;
  BlockTeam team{blockIdx.x % size, size};
  Arena own = residents.own_arena();
  PlanReader<BlockTeam> reader(team, own, job);
  for (Index place = blockIdx.x / size; place < residents.range.count; place += gridDim.x / size) {
    const Index problem = residents.range.first + place;
    const Status status = reader.run(problem, [&](const PlanRows& plan) {
      if (!sums_in_registers(plan.op, plan.cost.d, plan.width)) return read_rows(team, plan);
      team.tasks(groups(plan.cost.n, kWarp),
                 [&](BlockTeam&, int, Index task) { sum_point_rows(plan, task); });
    });
    residents.record(problem, {status, true, 0});
  }
}

// Gives `count` problems as many blocks as the device and its memory hold.
Index settle(Residents& residents, Index count, Index most_blocks, Index largest_group,
             Memory& memory, const Context& context) {
  for (Index room =
           smaller(most_blocks, larger<Index>((Index{1} << 31) / residents.block_bytes, 1));
       ; room /= 2) {
    const Index size = larger<Index>(smaller(room / count, largest_group), 1),
                group_count = smaller(count, room / size);
    const Index head = groups(sizeof(Counters) + (group_count + 2) * sizeof(unsigned), 128) * 128;
    const Index bytes = head + group_count * (size * residents.block_bytes + residents.group_bytes);
    char* scratch = room > 1 ? memory.try_reserve(bytes) : memory.reserve(bytes);
    if (!scratch) continue;
    clear(context, scratch, head);
    residents.signals = reinterpret_cast<Signals*>(Context::mailbox() + kMailboxBytes) - 1;
    residents.signals->done = 0;
    residents.signals->cancelled = 0;
    residents.group_size = static_cast<int>(size);
    residents.counters = reinterpret_cast<Counters*>(scratch);
    residents.arrivals = reinterpret_cast<unsigned*>(residents.counters + 1) + 2;
    residents.group_scratch = scratch + head;
    residents.block_scratch = residents.group_scratch + group_count * residents.group_bytes;
    return group_count * size;
  }
}

Summary await(const Residents& residents, const Context& context, bool shows_progress) {
  Index shown = 0;
  const auto show = [&](Index done) {
    if (shows_progress && done > shown) context.monitor->advance(done - shown), shown = done;
  };
  Counters counters;
  try {
    counters = *reinterpret_cast<const Counters*>(context.fetch(
        residents.counters, sizeof(Counters), [&] { show(residents.signals->done); }));
  } catch (const Cancelled&) {
    residents.signals->cancelled = 1;
    throw;
  }
  show(static_cast<Index>(counters.done));
  Summary summary{static_cast<Status>(counters.refusal % 4),
                  residents.batch_count - static_cast<Index>(counters.refusal / 4),
                  static_cast<Index>(counters.missed), 0};
  __builtin_memcpy(&summary.worst_error, &counters.worst_error, sizeof(double));
  return summary;
}

}  // namespace

Summary solve_resident(const SolveJob& job, Range range, Index unsolved, Residence mode,
                       const Context& context) {
  const Problems& problems = job.problems;
  const Index longest = larger(problems.n, problems.m);
  const int threads =
      threads_for(unsolved < context.hardware.multiprocessors ? 2 * longest : longest);
  const Index shared_bytes = half_sweep_shared_bytes(threads, problems.d);
  const Index most_blocks = resident_blocks(context, solve_problems, threads, shared_bytes);
  // A barrier costs about as much as 16,000 entries of a sweep.
  const Index tasks = groups(longest, problems.metric == Metric::kGiven ? kTile / 2 : kTile);
  const Index largest_group =
      mode == Residence::kInspect ? 1 : smaller(tasks, groups(problems.n * problems.m, 16384));

  BlockTeam team;
  GroupGeometry geometry{};
  geometry.group.size = static_cast<int>(largest_group);
  Arena own{nullptr, 0}, shared{nullptr, 0};
  Solver<BlockTeam, GroupGeometry>(team, geometry, own, job);
  geometry.reserve(shared, problems);
  Residents residents{range,    problems.batch.count, 1,       nullptr, nullptr,
                      own.used, shared.used,          nullptr, nullptr, nullptr};
  Memory memory(context), list(context);
  const Index blocks = settle(residents, unsolved, most_blocks, largest_group, memory, context);
  Index* left = nullptr;
  if (mode == Residence::kSolveLeft) {
    left = reinterpret_cast<Index*>(list.reserve(unsolved * sizeof(Index)));
    launch(context, list_left, {groups(range.count, 256), 256}, job.converged, range, left,
           reinterpret_cast<unsigned long long*>(residents.counters + 1));
  }
  launch(context, solve_problems, {blocks, threads, shared_bytes, residents.group_size > 1}, job,
         residents, left, unsolved, mode == Residence::kInspect);
  return await(residents, context, mode != Residence::kInspect && problems.batch.count > 1);
}

Summary read_plans_resident(const PlanJob& job, const Context& context) {
  const Problems& problems = job.problems;
  const Index length = job.transposed ? problems.n : problems.m,
              rows = problems.n + problems.m - length;
  const int threads = threads_for(length);
  const Index most_blocks =
      resident_blocks(context, read_plans, threads, plan_shared_bytes(threads));
  // A total needs all rows in one block, and a weight gradient has no rows to divide.
  const bool divides = job.op != PlanOp::kTotalCost && job.op != PlanOp::kWeightGradient;
  BlockTeam team;
  Arena own{nullptr, 0};
  PlanReader<BlockTeam>(team, own, job);
  Memory memory(context);
  Summary summary{};
  const Index run = larger(most_blocks, (Index{1} << 35) / (problems.n * problems.m *
                                                            (8 + problems.d + job.width % length)));
  in_runs(context, problems.batch.count, run, [&](Index first, Index count) {
    Residents residents{
        {first, count}, problems.batch.count, 1, nullptr, nullptr, own.used, 0, nullptr, nullptr,
        nullptr};
    const Index blocks =
        settle(residents, count, most_blocks, divides ? groups(rows, kWarp) : 1, memory, context);
    launch(context, read_plans, {blocks, threads, plan_shared_bytes(threads)}, job, residents);
    merge(summary, await(residents, context, false));
  });
  return summary;
}

}  // namespace fastot::gpu
