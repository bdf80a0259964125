// The rotations of one-sided Jacobi, and their order.
#pragma once

#include "linalg/arithmetic.cuh"

namespace tenferro {

constexpr u32 kMostSweeps = 100;

// Whether columns with the squared norms a and b and the inner product g are far from orthogonal.
// The QR that follows the rotations drops g / max(|x|, |y|), so short columns may be less so.
TF_INLINE bool needs_rotation(double a, double b, double squared_g, double tolerance) {
  constexpr double kShort = 1.0 / 256;  // A squared norm, beside entries of up to 1.
  const double squared = tolerance * tolerance;
  return squared_g > squared * fmax(fmax(a, b), squared * kShort) * fmax(fmin(a, b), kShort);
}

template <class T>
struct Rotation {
  double cosine;
  T sine;

  // The smaller of those that make two such columns orthogonal.
  static TF_INLINE Rotation of(double a, double b, T g, double tolerance) {
    const double squared_g = squared_magnitude(g), half_gap = (b - a) / 2;
    if (!needs_rotation(a, b, squared_g, tolerance)) return {1, T{}};
    const double squared_radius = fma(half_gap, half_gap, squared_g);
    const double adjacent = fma(squared_radius, rsqrt(squared_radius), fabs(half_gap));
    const double inverse = rsqrt(fma(adjacent, adjacent, squared_g));
    const double cosine = adjacent * inverse;
    T sine = times(copysign(inverse, half_gap), g);
    // A column meets thousands of rotations, so a Newton step takes the bias out of their length.
    const double shortfall = (fma(-cosine, cosine, 1.0) - squared_magnitude(sine)) / 2;
    multiply_add(sine, shortfall, sine);
    return {fma(cosine, shortfall, cosine), sine};
  }

  TF_INLINE void apply(T& x, T& y) const {
    T first = times(cosine, x), second = times(cosine, y);
    multiply_add(first, negated(conjugate(sine)), y);
    multiply_add(second, sine, x);
    x = first, y = second;
  }
};

struct Pair {
  u32 first, second;
};

// Pair number `index` of a step. Two members that would each meet itself meet each other.
TF_INLINE Pair pair_in_step(u32 members, u32 step, u32 index) {
  const u32 up = (step / 2 + 1 + index) % members;
  u32 down = ((step + 1) / 2 + members - 1 - index) % members;
  if (down == up) down = step / 2;
  return {min(down, up), max(down, up)};
}

}  // namespace tenferro
