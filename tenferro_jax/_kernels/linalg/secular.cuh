// The secular equation 1 + sum z_i^2 / (D_i - x) = 0, whose roots are the eigenvalues of
// diag(D) + z z^T. A half-warp works on a root or a pole, and the whole warp must take part.
//
// A root is held as its offset from the nearer pole, so that its distance to every pole is accurate
// however small. Orthogonal vectors need no more than that (Gu and Eisenstat, 1995).
#pragma once

#include "linalg/workspace.cuh"

namespace tenferro {

constexpr double kEpsilon = 0x1p-52;

// Pole i is moved up by i times this. That is far below rounding, yet makes equal poles distinct,
// so no rotations are needed to deflate them.
constexpr double kPoleSpacing = 0x1p-70;

struct Root {
  u32 origin;
  double offset;
};

// The poles ascend, and are of order 1 at most. If `Squares`, D holds their squares.
template <bool Squares>
struct SecularEquation {
  const double *poles, *z;
  u32 count;

  TF_INLINE double pole(u32 i) const { return fma(double(i), kPoleSpacing, poles[i]); }

  // D_i - D_j
  TF_INLINE double gap(u32 i, u32 j) const {
    const double difference = fma(double(i32(i - j)), kPoleSpacing, poles[i] - poles[j]);
    return Squares ? difference * fma(double(i + j), kPoleSpacing, poles[i] + poles[j])
                   : difference;
  }

  TF_INLINE double distance(u32 i, Root x) const { return gap(i, x.origin) - x.offset; }

  TF_INLINE double value(Root x) const {
    if (Squares) return sqrt(fma(pole(x.origin), pole(x.origin), x.offset));
    return poles[x.origin] + fma(double(x.origin), kPoleSpacing, x.offset);
  }

  struct Terms {
    double sum, slope;
  };

  TF_INLINE Terms terms(u32 first, u32 end, Root x) const {
    Terms total{};
#pragma unroll 2
    for (u32 i = first + half_warp_lane(); i < end; i += kPanel) {
      const double ratio = z[i] / distance(i, x);
      total = {fma(z[i], ratio, total.sum), fma(ratio, ratio, total.slope)};
    }
    return {half_warp_sum(total.sum), half_warp_sum(total.slope)};
  }

  // The root after pole j. Each step fits a constant and a pole on either side to the function and
  // its slope (Li, 1994), within a bracket.
  TF_INLINE Root root(u32 j, double squared_norm) const {
    constexpr u32 kTrustedSteps = 12, kMostSteps = 200;
    const bool is_last = j + 1 >= count;
    const double width = is_last ? 2 * squared_norm : gap(j + 1, j);
    double low = 0, high = width / 2, t = high;  // Distances from the origin.
    bool is_mirrored = false, is_done = j >= count;
    const auto current = [&] { return is_mirrored ? Root{j + 1, -t} : Root{j, t}; };

    for (u32 step = 0; step < kMostSteps; ++step) {
      const Terms before = terms(0, is_done ? 0 : j + 1, current());
      const Terms after = terms(j + 1, is_done ? 0 : count, current());
      if (!is_done) {
        double f = 1 + before.sum + after.sum;
        if (step == 0) is_mirrored = f < 0 && !is_last;
        f = is_mirrored ? -f : f;
        (f < 0 ? low : high) = t;
        const double near = (is_mirrored ? after.slope : before.slope) * t;
        const double far = (is_mirrored ? before.slope : after.slope) * (width - t);
        const double next = fitted_root((f + near - far) * width, near * t, far * (width - t));
        const double fitted = next * width;
        is_done = fabs(f) <= 8 * kEpsilon * (1 - before.sum + after.sum) ||
                  high - low <= 2 * kEpsilon * high;
        // Nothing checks the last step, and the fit holds only nearby.
        const bool is_trusted =
            is_done ? fabs(fitted - t) < t / 8 : step < kTrustedSteps || step % 2;
        if (is_trusted && low < fitted && fitted < high) {
          t = fitted;
        } else if (!is_done) {
          t = sqrt(fmax(low, 1e-120) * high);
        }
      }
      const bool is_other_done = shuffle(double(is_done), threadIdx.x % 32 ^ 16);
      if (is_done && is_other_done) break;
    }
    return current();
  }

  // Of c - near / t + far / (1 - t), between 0 and 1.
  static TF_INLINE double fitted_root(double c, double near, double far) {
    const double middle = c + near + far, rest = c - near + far;
    const double root = sqrt(fma(rest, rest, 4 * near * far));
    return middle > 0 ? 2 * near / (middle + root) : (middle - root) / (2 * c);
  }

  // The z_i for which the roots are exact. Each root is paired with a pole, so that all but one
  // of the factors are under 1.
  template <class RootOf>
  TF_INLINE double exact_z(u32 i, RootOf root_of) const {
    double product = 1;
#pragma unroll 2
    for (u32 j = half_warp_lane(); i < count && j < count; j += kPanel) {
      const u32 partner = j + (j >= i);
      product *= distance(i, root_of(j)) / (partner < count ? gap(i, partner) : -1);
    }
    product = half_warp_reduce(product, [](double& total, double x) { total *= x; });
    return i < count ? copysign(sqrt(product), z[i]) : 0;
  }
};

}  // namespace tenferro
