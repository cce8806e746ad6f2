#pragma once

#include <array>
#include <cstdint>

// This file has the transforms of Winograd's F(4x4, 3x3) (Lavin and Gray, 2016), vectorised across channels.
// Each maps a square of pixels X to M X M' for a constant M. Backward uses the three matrices transposed.
namespace lockstep::tiles {

constexpr int kOutputSide = 4;
constexpr int kSide = 6;
constexpr int kPoints = kSide * kSide;
constexpr std::int64_t kChannelMultiple = 16;

enum class Transform : std::uint8_t {
  kInput,           // 6x6 to 6x6
  kWeight,          // 3x3 to 6x6
  kOutput,          // 6x6 to 4x4
  kInputGradient,   // 6x6 to 6x6, accumulating
  kWeightGradient,  // 6x6 to 3x3
  kOutputGradient,  // 4x4 to 6x6
};

// A Square points to each pixel's channels, row by row.
template <typename T>
using Square = std::array<T*, kPoints>;

// Applies a transform with the processor's widest instruction set. T is float or double. `bias`, unless null,
// is added to each pixel of kOutput.
template <typename T>
void transform(Transform which, const Square<T>& from, const Square<T>& to, std::int64_t channels,
               const T* bias = nullptr);

}  // namespace lockstep::tiles
