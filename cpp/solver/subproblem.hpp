// Jobs of one problem, which the kernels make for themselves.
#pragma once

#include "solver/portable.hpp"

namespace fastot {
namespace {

// A balanced problem.
FASTOT_SHARED Problems one_problem(Metric metric, Index n, Index m, Index d, View x, View y, View a,
                                   View b, double reg) {
  return {{0, {}, 1}, n,   m,         d,         metric, {x, {}},   {y, {}}, {a, {}},
          {b, {}},    reg, kInfinity, kInfinity, false,  kInfinity, false};
}

struct Scalars {
  double value, mass, error;
  Index n_iter;
  bool converged;
};

FASTOT_SHARED void direct_outputs(SolveJob& job, Scalars* scalars, double* f, double* g) {
  job.f = f;
  job.g = g;
  job.value = view_of(&scalars->value);
  job.mass = view_of(&scalars->mass);
  job.error = view_of(&scalars->error);
  job.n_iter = &scalars->n_iter;
  job.converged = &scalars->converged;
}

}  // namespace
}  // namespace fastot
