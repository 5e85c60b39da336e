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
