// The three ways to give transport problems to the device. transport.cu chooses among them.
#pragma once

#include "context.hpp"

namespace fastot::gpu {

struct Range {
  Index first, count;
};

// What the blocks of a launch share. All start at zero.
struct Counters {
  unsigned long long taken, done, missed;
  unsigned long long worst_error;  // The bits of a positive double, which order as it does.
  unsigned long long
      refusal;  // Four times (problems after the first refused one + 1), plus its status.
};

// Whole small problems by matrix scaling, in one launch. Returns how many it left, which it marks
// as not converged. It leaves whatever is slow, out of range or bad.
bool fits_scaling(const SolveJob& job);
Index scale_problems(const SolveJob& job, Range range, const Context& context);

// The driver runs on the device, on one or several blocks to a problem.
enum class Residence { kInspect, kSolveAll, kSolveLeft };
Summary solve_resident(const SolveJob& job, Range range, Index unsolved, Residence mode,
                       const Context& context);
Summary read_plans_resident(const PlanJob& job, const Context& context);

// The driver runs on the host, and each problem in turn has the whole device.
Summary solve_on_grid(const SolveJob& job, const Context& context, bool counts_steps);
Summary read_plans_on_grid(const PlanJob& job, const Context& context);

Summary solve(const SolveJob& job, const Context& context, bool counts_steps);

}  // namespace fastot::gpu
