#include "worker/kernels/tiles.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/kernels/tiles.cpp"
#include <hwy/foreach_target.h>  // Highway re-includes this file for each instruction set.
#include <hwy/highway.h>

#include "worker/kernels/toom_cook.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::tiles::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

#define LOCKSTEP_UNROLL_SIDE _Pragma("GCC unroll 6")

// Returns `sum` plus a matrix row times `values`. The loop is unrolled, so that zeros cost nothing.
template <Matrix kMatrix, typename Tag>
HWY_INLINE hn::Vec<Tag> row_times(Tag tag, int row, const std::array<hn::Vec<Tag>, kSide>& values,
                                  hn::Vec<Tag> sum) {
  LOCKSTEP_UNROLL_SIDE for (int i = 0; i < kMatrix.columns; ++i) {
    const auto factor = static_cast<hn::TFromD<Tag>>(kMatrix.at[row][i]);
    if (factor != 0) sum = hn::MulAdd(hn::Set(tag, factor), values[i], sum);
  }
  return sum;
}

template <Matrix kMatrix, bool kAdds, typename T>
void sandwich(const Square<T>& from, const Square<T>& to, std::int64_t channels, const T* bias = nullptr) {
  constexpr hn::CappedTag<T, kChannelMultiple> kTag;
  using Line = std::array<hn::Vec<decltype(kTag)>, kSide>;
  for (std::int64_t c = 0; c < channels; c += hn::MaxLanes(kTag)) {
    std::array<Line, kSide> half;
    for (int x = 0; x < kMatrix.columns; ++x) {
      Line column;
      LOCKSTEP_UNROLL_SIDE for (int y = 0; y < kMatrix.columns; ++y) column[y] =
          hn::LoadU(kTag, from[(y * kMatrix.columns) + x] + c);
      LOCKSTEP_UNROLL_SIDE for (int y = 0; y < kMatrix.rows; ++y) half[y][x] =
          row_times<kMatrix>(kTag, y, column, hn::Zero(kTag));
    }
    const auto start = bias != nullptr ? hn::LoadU(kTag, bias + c) : hn::Zero(kTag);
    for (int y = 0; y < kMatrix.rows; ++y) {
      LOCKSTEP_UNROLL_SIDE for (int x = 0; x < kMatrix.rows; ++x) {
        T* place = to[(y * kMatrix.rows) + x] + c;
        hn::StoreU(row_times<kMatrix>(kTag, x, half[y], kAdds ? hn::LoadU(kTag, place) : start), kTag, place);
      }
    }
  }
}

template <typename T>
void transform_square(Transform which, const Square<T>& from, const Square<T>& to, std::int64_t channels,
                      const T* bias) {
  switch (which) {
    case Transform::kInput: return sandwich<input_matrix(), false>(from, to, channels);
    case Transform::kWeight: return sandwich<weight_matrix(), false>(from, to, channels);
    case Transform::kOutput: return sandwich<output_matrix(), false>(from, to, channels, bias);
    case Transform::kInputGradient: return sandwich<input_matrix().transposed(), true>(from, to, channels);
    case Transform::kWeightGradient: return sandwich<weight_matrix().transposed(), false>(from, to, channels);
    case Transform::kOutputGradient: return sandwich<output_matrix().transposed(), false>(from, to, channels);
  }
}

}  // namespace
}  // namespace lockstep::tiles::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::tiles {

template <typename T>
void transform(Transform which, const Square<T>& from, const Square<T>& to, std::int64_t channels,
               const T* bias) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(transform_square<T>)(which, from, to, channels, bias);
}

template void transform(Transform, const Square<float>&, const Square<float>&, std::int64_t, const float*);
template void transform(Transform, const Square<double>&, const Square<double>&, std::int64_t, const double*);

}  // namespace lockstep::tiles
#endif
