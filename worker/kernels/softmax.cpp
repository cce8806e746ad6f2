#include "worker/kernels/softmax.h"

#include <cmath>
#include <limits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/kernels/softmax.cpp"
#include <hwy/foreach_target.h>  // Highway re-includes this file for each instruction set.

#include "worker/kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::softmax::HWY_NAMESPACE {
namespace {

using namespace vectors::HWY_NAMESPACE;

// Calls `visit` with each vector, its place and its length. The last one is filled up with minus infinity.
template <typename T>
HWY_INLINE void for_each_part(std::span<const T> row, const auto& visit) {
  constexpr Tag<T> kTag;
  for_each_vector<T>(std::ssize(row), [&](std::int64_t at, std::int64_t count) LOCKSTEP_INLINE_LAMBDA {
    visit(count == kLanes<T> ? hn::LoadU(kTag, &row[at])
                             : hn::LoadNOr(hn::Neg(hn::Inf(kTag)), kTag, &row[at], count),
          at, count);
  });
}

template <typename T>
T log_of_sum(std::span<const T> row) {
  auto largest = splat(std::numeric_limits<T>::lowest());
  for_each_part(row, [&](auto x, auto...) LOCKSTEP_INLINE_LAMBDA { largest = hn::Max(largest, x); });
  largest = hn::MaxOfLanes(Tag<T>(), largest);
  auto sum = splat<T>(0);
  for_each_part(row, [&](auto x, auto...) LOCKSTEP_INLINE_LAMBDA {
    sum = hn::Add(sum, exp_of_negative<T>(hn::Sub(x, largest)));
  });
  return hn::GetLane(largest) + std::log(hn::ReduceSum(Tag<T>(), sum));
}

template <typename T>
void write_exp(std::span<const T> row, T shift, T factor, std::span<T> out) {
  for_each_part(row, [&](auto x, std::int64_t at, std::int64_t count) LOCKSTEP_INLINE_LAMBDA {
    store_some(hn::Mul(splat(factor), exp_of_negative<T>(hn::Sub(x, splat(shift)))), &out[at], count);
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
