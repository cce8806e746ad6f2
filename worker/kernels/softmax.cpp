#include "worker/kernels/softmax.h"

#include <cmath>
#include <limits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/kernels/softmax.cpp"
#include <hwy/foreach_target.h>  // includes this file once for each instruction set
#include <hwy/highway.h>
// This one needs the one above.
#include <hwy/contrib/math/math-inl.h>

HWY_BEFORE_NAMESPACE();
namespace lockstep::softmax::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Smaller results become zero. They add nothing, and subnormal gradients would slow the next product down.
template <typename T>
constexpr T kLowestExponent = sizeof(T) == sizeof(float) ? -60 : -100;

// Calls `visit` with each vector and its place. The last one is filled up with minus infinity.
template <typename T>
HWY_INLINE void for_each_vector(std::span<const T> row, const auto& visit) {
  constexpr hn::ScalableTag<T> kTag;
  std::size_t at = 0;
  for (; at + hn::Lanes(kTag) <= row.size(); at += hn::Lanes(kTag)) visit(hn::LoadU(kTag, &row[at]), at);
  if (at < row.size()) visit(hn::LoadNOr(hn::Neg(hn::Inf(kTag)), kTag, &row[at], row.size() - at), at);
}

// NaN stays NaN.
template <typename Tag>
HWY_INLINE hn::Vec<Tag> exp_of(Tag tag, hn::Vec<Tag> x) {
  const auto result =
      hn::IfThenZeroElse(hn::Lt(x, hn::Set(tag, kLowestExponent<hn::TFromD<Tag>>)), hn::Exp(tag, x));
  return hn::IfThenElse(hn::IsNaN(x), x, result);
}

template <typename T>
T log_of_sum(std::span<const T> row) {
  constexpr hn::ScalableTag<T> kTag;
  auto largest = hn::Set(kTag, std::numeric_limits<T>::lowest());
  for_each_vector(row, [&](auto x, std::size_t /*at*/) HWY_ATTR { largest = hn::Max(largest, x); });
  largest = hn::MaxOfLanes(kTag, largest);
  auto sum = hn::Zero(kTag);
  for_each_vector(row, [&](auto x, std::size_t /*at*/)
                           HWY_ATTR { sum = hn::Add(sum, exp_of(kTag, hn::Sub(x, largest))); });
  return hn::GetLane(largest) + std::log(hn::ReduceSum(kTag, sum));
}

template <typename T>
void write_exp(std::span<const T> row, T shift, T factor, std::span<T> out) {
  constexpr hn::ScalableTag<T> kTag;
  for_each_vector(row, [&](auto x, std::size_t at) HWY_ATTR {
    const auto result = hn::Mul(hn::Set(kTag, factor), exp_of(kTag, hn::Sub(x, hn::Set(kTag, shift))));
    const std::size_t left = row.size() - at;
    left >= hn::Lanes(kTag) ? hn::StoreU(result, kTag, &out[at]) : hn::StoreN(result, kTag, &out[at], left);
  });
}

}  // namespace
}  // namespace lockstep::softmax::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::softmax {

template <typename T>
T log_sum_exp(std::span<const T> row) {
  HWY_EXPORT_T(Table, log_of_sum<T>);
  return HWY_DYNAMIC_DISPATCH_T(Table)(row);
}

template <typename T>
void scaled_exp(std::span<const T> row, T shift, T factor, std::span<T> out) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(write_exp<T>)(row, shift, factor, out);
}

template float log_sum_exp(std::span<const float>);
template double log_sum_exp(std::span<const double>);
template void scaled_exp(std::span<const float>, float, float, std::span<float>);
template void scaled_exp(std::span<const double>, double, double, std::span<double>);

}  // namespace lockstep::softmax
#endif
