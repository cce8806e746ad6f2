// The Highway kernels share these helpers, and include them once per instruction set, hence the toggle.
#if defined(LOCKSTEP_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LOCKSTEP_VECTORS_INL_H
#undef LOCKSTEP_VECTORS_INL_H
#else
#define LOCKSTEP_VECTORS_INL_H
#endif

#include <hwy/aligned_allocator.h>
#include <hwy/highway.h>
// math-inl.h must be included after highway.h.
#include <hwy/contrib/math/math-inl.h>

#include <cstdint>
#include <numbers>

#define LOCKSTEP_UNROLL _Pragma("GCC unroll 24")

HWY_BEFORE_NAMESPACE();
namespace lockstep::vectors::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <typename T>
using Tag = hn::ScalableTag<T>;
template <typename T>
using Vector = hn::Vec<Tag<T>>;
template <typename T>
constexpr std::int64_t kLanes = hn::MaxLanes(Tag<T>());

// An AlignedArray is uninitialised, and aligned for vectors.
template <typename T>
using AlignedArray = decltype(hwy::AllocateAligned<T>(0));

constexpr bool kHas32Registers = HWY_TARGET <= HWY_AVX3;

template <typename T>
HWY_INLINE Vector<T> splat(T value) {
  return hn::Set(Tag<T>(), value);
}

// Loads up to `count` elements. The other lanes are zero, and their memory is not touched.
template <typename T>
HWY_INLINE Vector<T> load_some(const T* from, std::int64_t count) {
  return count >= kLanes<T> ? hn::LoadU(Tag<T>(), from) : hn::LoadN(Tag<T>(), from, count);
}

template <typename T>
HWY_INLINE void store_some(Vector<T> values, T* to, std::int64_t count) {
  count >= kLanes<T> ? hn::StoreU(values, Tag<T>(), to) : hn::StoreN(values, Tag<T>(), to, count);
}

template <typename T>
HWY_INLINE hn::Mask<Tag<T>> load_flags(const bool* from, std::int64_t count) {
  constexpr hn::Rebind<std::uint8_t, Tag<T>> kBytes;
  constexpr hn::RebindToUnsigned<Tag<T>> kWords;
  const auto* const bytes = reinterpret_cast<const std::uint8_t*>(from);
  const auto flags = count >= kLanes<T> ? hn::LoadU(kBytes, bytes) : hn::LoadN(kBytes, bytes, count);
  return hn::RebindMask(Tag<T>(), hn::Ne(hn::PromoteTo(kWords, flags), hn::Zero(kWords)));
}

// Calls `visit(at, count)` for each vector's worth. For all but the last, the compiler knows the count.
template <typename T>
HWY_INLINE void for_each_vector(std::int64_t length, const auto& visit) {
  std::int64_t at = 0;
  for (; at + kLanes<T> <= length; at += kLanes<T>) visit(at, kLanes<T>);
  if (at < length) visit(at, length - at);
}

#define LOCKSTEP_INLINE_LAMBDA HWY_ATTR __attribute__((always_inline))

// Smaller exponentials add nothing to a sum, and would slow the next product with subnormal gradients.
template <typename T>
constexpr T kLowestUsefulExponent = sizeof(T) == sizeof(float) ? -60 : -100;
template <typename T>
constexpr T kLowestNormalExponent = sizeof(T) == sizeof(float) ? -87 : -708;

// Returns exp(x) for x up to 0, and zero for x below `lowest`. NaN stays NaN.
template <typename T>
HWY_INLINE Vector<T> exp_of_negative(Vector<T> x, T lowest = kLowestUsefulExponent<T>) {
  const auto is_tiny = hn::Lt(x, splat(lowest));
  if constexpr (sizeof(T) == sizeof(double)) {
    return hn::IfThenElse(hn::IsNaN(x), x, hn::IfThenZeroElse(is_tiny, hn::Exp(Tag<T>(), x)));
  } else {
    // This takes half the instructions of Highway's Exp, which handles any x. With x = n log 2 + r, exp(x) is
    // 2^n times the Taylor series at r, within 3e-7. Adding kRounder leaves 2^n's exponent in the low bits.
    constexpr float kRounder = 0x1.8p23F + 127;
    constexpr auto kLog2 = static_cast<float>(std::numbers::ln2);
    const auto rounded = hn::MulAdd(x, splat(std::numbers::log2e_v<float>), splat(kRounder));
    const auto r = hn::NegMulAdd(hn::Sub(rounded, splat(kRounder)), splat(kLog2), x);
    auto series = splat(1.0F / 720);
    LOCKSTEP_UNROLL for (const float factorial : {120, 24, 6, 2, 1, 1}) {
      series = hn::MulAdd(series, r, splat(1 / factorial));
    }
    const auto power = hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<Tag<T>>(), rounded));
    return hn::IfThenZeroElse(is_tiny, hn::Mul(series, hn::BitCast(Tag<T>(), power)));
  }
}

// Returns dropout's factors for the elements from number `first` on. They are a hash of the element's number
// and the key, so backward regenerates them and no mask is kept.
template <typename T>
HWY_INLINE Vector<T> dropout_factors(std::uint64_t key, std::int64_t first, double probability) {
  constexpr hn::Rebind<std::uint32_t, Tag<T>> kWords;
  const auto word = [&](std::uint64_t value)
                        LOCKSTEP_INLINE_LAMBDA { return hn::Set(kWords, static_cast<std::uint32_t>(value)); };
  // The hash is three rounds of MurmurHash3's two multipliers. Each of the first two mixes in half the key.
  const auto stir = [&](auto x, std::uint32_t multiplier) LOCKSTEP_INLINE_LAMBDA {
    return hn::Mul(hn::Xor(x, hn::ShiftRight<16>(x)), word(multiplier));
  };
  auto bits = stir(hn::Add(hn::Iota(kWords, 0), word(key + first)), 0x85ebca6b);
  bits = stir(stir(hn::Xor(bits, word(key >> 32)), 0xc2b2ae35), 0x85ebca6b);
  const auto uniform = hn::BitCast(hn::RebindToSigned<decltype(kWords)>(), hn::ShiftRight<8>(bits));
  Vector<T> number;
  if constexpr (sizeof(T) == sizeof(float)) {
    number = hn::ConvertTo(Tag<T>(), uniform);
  } else {
    number = hn::PromoteTo(Tag<T>(), uniform);
  }
  return hn::IfThenZeroElse(hn::Lt(number, splat(static_cast<T>(probability * (1 << 24)))),
                            splat(static_cast<T>(1 / (1 - probability))));
}

}  // namespace lockstep::vectors::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
