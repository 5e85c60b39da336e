// One component's weighted moments over a block of points, with coordinates across the lanes.
#pragma once

#include "kernels/simd.hpp"

namespace fastot {
namespace {

struct Moments {
  Index d, width;  // Rows are padded to `width`, a whole number of vectors.
  double *centred, *weighted;

  // second[row + r][column...] += sum_p centred[p][row + r] weighted[p][column...].
  template <int R>
  FASTOT_INLINE void add_tile(Index count, Index row, Index column, double* second) const {
    Doubles sum[R] = {};
    for (Index p = 0; p < count * width; p += width) {
      const Doubles x = load(weighted + p + column);
      for (int r = 0; r < R; ++r) sum[r] += centred[p + row + r] * x;
    }
    for (int r = 0; r < R; ++r) {
      double* to = second + (row + r) * width + column;
      store(to, load(to) + sum[r]);
    }
  }

  // `sums` holds the diagonal's second moments, then the first moments.
  void add_diagonal(const double* points, const double* mean, const double* mass, const int* chosen,
                    Index count, double* sums) const {
    const auto add_columns = [&](Index k, auto wide) __attribute__((always_inline)) {
      constexpr int kWide = sizeof(wide);
      Doubles first[kWide] = {}, second[kWide] = {};
      for (Index p = 0; p < count; ++p) {
        for (int v = 0; v < kWide; ++v) {
          const Index column = k + v * kLanes<double>;
          const Doubles x = load(points + chosen[p] * width + column) - load(mean + column);
          const Doubles scaled = mass[chosen[p]] * x;
          first[v] += scaled;
          second[v] += scaled * x;
        }
      }
      for (int v = 0; v < kWide; ++v) {
        double* to = sums + k + v * kLanes<double>;
        store(to, load(to) + second[v]);
        store(to + width, load(to + width) + first[v]);
      }
    };
    Index k = 0;
    for (; k + 4 * kLanes<double> <= width; k += 4 * kLanes<double>) add_columns(k, std::int32_t{});
    for (; k < width; k += kLanes<double>) add_columns(k, char{});
  }

  // `sums` holds d rows of second moments, of which the lower triangle is kept, then the first
  // moments. Only the `count` chosen points are read.
  void add(const double* points, const double* mean, const double* mass, const int* chosen,
           Index count, double* sums) const {
    for (Index k = 0; k < width; k += kLanes<double>) {
      const Doubles centre = load(mean + k);
      Doubles first{};
      for (Index p = 0; p < count; ++p) {
        const Doubles x = load(points + chosen[p] * width + k) - centre,
                      scaled = mass[chosen[p]] * x;
        store(centred + p * width + k, x);
        store(weighted + p * width + k, scaled);
        first += scaled;
      }
      store(sums + d * width + k, load(sums + d * width + k) + first);
    }
    for (Index column = 0; column < d; column += kLanes<double>) {
      Index row = column;
      for (; row + 8 <= d; row += 8) add_tile<8>(count, row, column, sums);
      if (row + 4 <= d) add_tile<4>(count, row, column, sums), row += 4;
      if (row + 2 <= d) add_tile<2>(count, row, column, sums), row += 2;
      if (row < d) add_tile<1>(count, row, column, sums);
    }
  }
};

}  // namespace
}  // namespace fastot
