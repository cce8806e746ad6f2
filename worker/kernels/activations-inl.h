// This file has vectorised activation functions. It is included once per instruction set, hence the toggle.
#if defined(LOCKSTEP_ACTIVATIONS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LOCKSTEP_ACTIVATIONS_INL_H
#undef LOCKSTEP_ACTIVATIONS_INL_H
#else
#define LOCKSTEP_ACTIVATIONS_INL_H
#endif

#include <array>
#include <cmath>
#include <numbers>

#include "worker/kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::vectors::HWY_NAMESPACE {

// The normal CDF is computed lane by lane, since Highway has no erf.
template <typename T>
HWY_NOINLINE Vector<T> exact_normal_distribution(Vector<T> x) {
  std::array<T, kLanes<T>> lanes{};
  hn::StoreU(x, Tag<T>(), lanes.data());
  for (T& lane : lanes) lane = std::erfc(-lane / std::numbers::sqrt2) / 2;
  return hn::LoadU(Tag<T>(), lanes.data());
}

// Returns exp(-|x|), the `small` of sigmoid() and silu(). Tiny values matter, as a loss may take their log.
template <typename T>
HWY_INLINE Vector<T> exp_of_distance(Vector<T> x) {
  return exp_of_negative<T>(hn::Or(x, hn::SignBit(Tag<T>())), kLowestNormalExponent<T>);
}

template <typename T>
HWY_INLINE Vector<T> sigmoid(Vector<T> x, Vector<T> small) {
  return hn::Div(hn::IfNegativeThenElse(x, small, splat<T>(1)), hn::Add(splat<T>(1), small));
}

template <typename T>
HWY_INLINE Vector<T> silu(Vector<T> x, Vector<T> small) {
  return hn::Mul(x, sigmoid<T>(x, small));
}

template <typename T>
HWY_INLINE Vector<T> silu_slope(Vector<T> x, Vector<T> small) {
  const auto gate = sigmoid<T>(x, small);
  return hn::MulAdd(hn::NegMulAdd(x, gate, x), gate, gate);
}

// Returns the standard normal density, which normal_distribution() and the GELU functions take as `density`.
template <typename T>
HWY_INLINE Vector<T> normal_density(Vector<T> x) {
  constexpr double kLogOfPeak = -0.9189385332046727;  // log(1 / sqrt(2 pi))
  return exp_of_negative<T>(hn::MulAdd(hn::Mul(x, x), splat<T>(-0.5), splat<T>(kLogOfPeak)));
}

// In float32, the CDF uses formula 26.2.17 of Abramowitz and Stegun, which is accurate to 7.5e-8.
template <typename T>
HWY_INLINE Vector<T> normal_distribution(Vector<T> x, Vector<T> density) {
  if constexpr (sizeof(T) == sizeof(double)) {
    return exact_normal_distribution<T>(x);
  } else {
    const auto one = splat(1.0F);
    const auto t = hn::Div(one, hn::MulAdd(hn::Abs(x), splat(0.2316419F), one));
    auto series = splat(1.330274429F);
    LOCKSTEP_UNROLL for (const float factor : {-1.821255978F, 1.781477937F, -0.356563782F, 0.319381530F}) {
      series = hn::MulAdd(series, t, splat(factor));
    }
    const auto tail = hn::Mul(series, hn::Mul(t, density));
    return hn::IfNegativeThenElse(x, tail, hn::Sub(one, tail));
  }
}

template <typename T>
HWY_INLINE Vector<T> gelu(Vector<T> x, Vector<T> density) {
  return hn::Mul(x, normal_distribution<T>(x, density));
}

template <typename T>
HWY_INLINE Vector<T> gelu_slope(Vector<T> x, Vector<T> density) {
  return hn::MulAdd(x, density, normal_distribution<T>(x, density));
}

}  // namespace lockstep::vectors::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
