// Each component's weighted moments over a chunk, four points at a time on the tensor cores.
//
// A warp owns one 16 x 16 tile of one component's second moments for one slice of the points, and
// passes over points that the component has no share of.
#pragma once

#include "gaussian_density.cuh"

namespace fastot::gpu {
namespace {

// A tile's sums: 16 x 16 second moments, its rows' 16 first moments, and the mass.
constexpr int kTileSums = 16 * 16 + 16 + 1;

struct MomentTiles {
  Index per_component, slices;  // Only tiles on or below the diagonal are kept.
  double* sums;                 // (slices, components, tiles, kTileSums), running over the chunks.
};

__global__ void __launch_bounds__(256, 3)
    add_moments(const __grid_constant__ MixtureChunk chunk, const MomentTiles tiles) {
  const Index task = grid_thread() / kWarp, per_slice = chunk.job.components * tiles.per_component;
  if (task >= per_slice * tiles.slices) return;
  const Index slice = task / per_slice, component = task % per_slice / tiles.per_component;
  int tile_row = 0, tile_column = static_cast<int>(task % tiles.per_component);
  while (tile_column > tile_row) tile_column -= ++tile_row;
  const int width = static_cast<int>(chunk.width), rows = 16 * tile_row + lane() / 4,
            columns = 16 * tile_column + lane() / 4;
  const bool has_lower = rows + 8 < width, on_diagonal = tile_row == tile_column;
  const double* mean = chunk.means + component * width;
  const double row_means[2] = {mean[rows], has_lower ? mean[rows + 8] : 0};
  const double log_cutoff = chunk.log_cutoffs[component];
  const double* terms = chunk.terms + component * chunk.stride;
  double second[2][2][2] = {}, first[2] = {}, mass = 0;
  for (Index base = slice * kWarp; base < chunk.count; base += tiles.slices * kWarp) {
    const double log_share = terms[base + lane()] - chunk.log_probs[base + lane()];
    const unsigned kept = __ballot_sync(kAllLanes, log_share > log_cutoff);
    if (!kept) continue;
    const double share = log_share > log_cutoff ? exp(log_share) * chunk.weights[base + lane()] : 0;
    mass += share;
    const double* x = chunk.points + (base + lane() % 4) * width;
#pragma unroll
    for (int four = 0; four < kWarp; four += 4, x += 4 * width) {
      if (!(kept >> four & 15)) continue;
      const double weight = __shfl_sync(kAllLanes, share, four + lane() % 4);
      const double upper = x[rows] - row_means[0],
                   lower = has_lower ? x[rows + 8] - row_means[1] : 0;
      const double left = on_diagonal ? upper : x[columns] - mean[columns];
      const double right = on_diagonal ? lower : x[columns + 8] - mean[columns + 8];
      const double weighted[2] = {weight * upper, weight * lower};
      first[0] += weighted[0];
      first[1] += weighted[1];
      multiply_add(second[0][0], second[1][0], weighted[0], weighted[1], left);
      if (has_lower || !on_diagonal)
        multiply_add(second[0][1], second[1][1], weighted[0], weighted[1], right);
    }
  }
  double* sums = tiles.sums + task * kTileSums;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = 8 * half + lane() / 4;
#pragma unroll
    for (int entry = 0; entry < 4; ++entry)
      sums[row * 16 + entry / 2 * 8 + lane() % 4 * 2 + entry % 2] +=
          second[half][entry / 2][entry % 2];
    first[half] += __shfl_xor_sync(kAllLanes, first[half], 1);
    first[half] += __shfl_xor_sync(kAllLanes, first[half], 2);
    if (lane() % 4 == 0) sums[256 + row] += first[half];
  }
  mass = across_warp<Add>(mass);
  if (lane() == 0) sums[kTileSums - 1] += mass;
}

// Adds up the blocks' and the slices' sums, in the layout of MixtureJob::statistics. A warp to an
// entry.
__global__ void collect_statistics(const __grid_constant__ MixtureChunk chunk,
                                   const MomentTiles tiles, Index blocks, double* statistics) {
  const Index d = chunk.job.d, components = chunk.job.components;
  for (Index entry = grid_thread() / kWarp; entry < statistics_size(chunk.job);
       entry += grid_threads() / kWarp) {
    const double* parts = chunk.log_likelihoods;
    Index count = blocks, stride = 1;
    if (entry > 0) {
      Index rest = entry - 1, component = rest, i = 0, j = 0, place = kTileSums - 1;
      if (rest >= components * (1 + d)) {
        rest -= components * (1 + d);
        component = rest / (d * d);
        i = larger(rest / d % d, rest % d);
        j = smaller(rest / d % d, rest % d);
        place = i % 16 * 16 + j % 16;
      } else if (rest >= components) {
        component = (rest - components) / d;
        i = (rest - components) % d;
        place = 256 + i % 16;
      }
      const Index tile = i / 16 * (i / 16 + 1) / 2 + j / 16;
      parts = tiles.sums + (component * tiles.per_component + tile) * kTileSums + place;
      count = tiles.slices;
      stride = components * tiles.per_component * kTileSums;
    }
    double total = 0;
    for (Index part = lane(); part < count; part += kWarp) total += parts[part * stride];
    total = across_warp<Add>(total);
    if (lane() == 0) statistics[entry] = total;
  }
}

}  // namespace
}  // namespace fastot::gpu
