#include <ATen/Parallel.h>

#include <algorithm>
#include <numeric>

#include "loader/sample_order.h"
#include "worker/kernels/convolution_node.h"
#include "worker/kernels/gemm.h"
#include "worker/kernels/lanes.h"
#include "worker/kernels/products.h"
#include "worker/kernels/tiles.h"

// This file runs a 3x3 convolution with a quarter of the direct method's multiplications. For each of the 36
// points of a 6x6 tile, it multiplies transformed tiles [tiles, C] by transformed weights [C, O].
namespace lockstep {
namespace {

using tiles::kPoints;
using tiles::Transform;

// Below these sizes, the transforms of the pixels and of the weights cost more than the products save.
constexpr std::int64_t kLeastChannelsInAndOut = 48;
constexpr std::int64_t kLeastPixels = 256;
// Tiles are taken a few at a time, so that their transforms are still in the cache when they are multiplied.
constexpr std::int64_t kTilesAtATime = 256;

std::int64_t tiles_along(std::int64_t extent) { return divide_up(extent, tiles::kOutputSide); }

// A Spectrum is [row][point][channel]. The gap after each row spreads a point's rows over the cache sets.
template <typename T>
class Spectrum {
 public:
  Spectrum(std::int64_t rows, std::int64_t channels, const at::Tensor& like)
      : channels_(channels),
        storage_(like.new_empty({rows, (kPoints * channels) + tiles::kChannelMultiple})),
        rows_{storage_.data_ptr<T>(), storage_.stride(0)} {}

  gemm::Matrix<T> point(std::int64_t index) const { return rows_.from(0, index * channels_); }

  tiles::Square<T> square(std::int64_t row) const {
    tiles::Square<T> places;
    for (int i = 0; i < kPoints; ++i) places[i] = rows_.from(row, i * channels_).data;
    return places;
  }

 private:
  std::int64_t channels_;
  at::Tensor storage_;
  gemm::Matrix<T> rows_;
};

// A Tiling cuts the pixels of a channels-last tensor into squares. A band is one row of squares, and bands
// are numbered across all images.
struct Tiling {
  std::int64_t down;
  std::int64_t across;
  int side;
  Convolution::Pair padding{0, 0};
};

constexpr Tiling kFilters{1, 1, 3};  // A filter is treated as an image of one square.

// Transforms between one band's squares and the rows of `spectrum` from `first_row` on.
template <typename T>
void transform_band(Transform which, const at::Tensor& pixels, std::int64_t band, const Tiling& tiling,
                    const Spectrum<T>& spectrum, std::int64_t first_row, T* outside, const T* bias) {
  const bool into_spectrum =
      which == Transform::kInput || which == Transform::kWeight || which == Transform::kOutputGradient;
  const std::int64_t channels = pixels.size(1);
  const std::int64_t height = pixels.size(2);
  const std::int64_t width = pixels.size(3);
  T* const origin = static_cast<T*>(pixels.data_ptr()) + (band / tiling.down * height * width * channels);
  const std::int64_t top = (band % tiling.down * tiles::kOutputSide) - tiling.padding[0];
  tiles::Square<T> square{};
  for (std::int64_t i = 0; i < tiling.across; ++i) {
    const std::int64_t left = (i * tiles::kOutputSide) - tiling.padding[1];
    auto place = square.begin();
    for (std::int64_t y = top; y < top + tiling.side; ++y) {
      for (std::int64_t x = left; x < left + tiling.side; ++x)
        *place++ =
            y >= 0 && y < height && x >= 0 && x < width ? origin + (((y * width) + x) * channels) : outside;
    }
    const tiles::Square<T> points = spectrum.square(first_row + i);
    tiles::transform(which, into_spectrum ? square : points, into_spectrum ? points : square, channels, bias);
  }
}

template <typename T>
void transform(Transform which, const at::Tensor& pixels, Range bands, const Tiling& tiling,
               const Spectrum<T>& spectrum, const at::Tensor& bias = {}) {
  // Neighbouring bands add to the same pixels of the input's gradient, so they take turns.
  const std::int64_t turns = which == Transform::kInputGradient ? 2 : 1;
  for (std::int64_t turn = 0; turn < turns; ++turn) {
    at::parallel_for(0, divide_up(bands.size - turn, turns), 1, [&](std::int64_t begin, std::int64_t end) {
      std::vector<T> outside(pixels.size(1));  // This buffer stands in for pixels beyond the edge.
      for (std::int64_t band = (begin * turns) + turn; band < end * turns; band += turns)
        transform_band<T>(which, pixels, bands.begin + band, tiling, spectrum, band * tiling.across,
                          outside.data(), bias.defined() ? bias.const_data_ptr<T>() : nullptr);
    });
  }
}

// `product_at(point)` says what to multiply.
void multiply_points(const auto& product_at) {
  at::parallel_for(0, kPoints, 1, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t point = begin; point + 1 < end; ++point)
      gemm::multiply(product_at(point), product_at(point + 1));
    gemm::multiply(product_at(end - 1));
  });
}

template <typename T>
class Winograd {
 public:
  explicit Winograd(const Convolution& c)
      : c_(c),
        in_(c.weight.size(1)),
        out_(c.weight.size(0)),
        outputs_{tiles_along(c.output_size(0)), tiles_along(c.output_size(1)), tiles::kOutputSide},
        inputs_{outputs_.down, outputs_.across, tiles::kSide, c.padding},
        bands_(c.input.size(0) * outputs_.down),
        at_a_time_(
            divide_up(bands_, divide_up(bands_ * outputs_.across, kTilesAtATime * at::get_num_threads()))),
        weights_(out_, in_, c.weight),
        x_(at_a_time_ * outputs_.across, in_, c.weight),
        y_(at_a_time_ * outputs_.across, out_, c.weight) {}

  void forward(const at::Tensor& output) const {
    transform(Transform::kWeight, c_.weight, {0, out_}, kFilters, weights_);
    for_each_chunk([&](Range bands, std::int64_t rows) {
      transform(Transform::kInput, c_.input, bands, inputs_, x_);
      multiply_points([&](std::int64_t p) {
        return gemm::Product<T>{rows, out_, in_, x_.point(p), weights_.point(p).transposed(), y_.point(p)};
      });
      transform(Transform::kOutput, output, bands, outputs_, y_, c_.bias);
    });
  }

  // Backward transforms the input and weights again, since saved transforms would be up to 4 times as large.
  void backward(const at::Tensor& of_output, const ConvolutionGradients& gradients) const {
    const bool of_input = gradients.input.defined();
    const bool of_weight = gradients.weight.defined();
    if (of_input) transform(Transform::kWeight, c_.weight, {0, out_}, kFilters, weights_);
    if (of_input) gradients.input.zero_();
    // With a single chunk, the weights' gradient can reuse the memory of the transformed weights.
    const Spectrum<T> of_weights = at_a_time_ >= bands_ ? weights_ : Spectrum<T>(out_, in_, c_.weight);
    for_each_chunk([&](Range bands, std::int64_t rows) {
      transform(Transform::kOutputGradient, of_output, bands, outputs_, y_);
      if (of_input) {
        multiply_points([&](std::int64_t p) {
          return gemm::Product<T>{rows, in_, out_, y_.point(p), weights_.point(p), x_.point(p)};
        });
        transform(Transform::kInputGradient, gradients.input, bands, inputs_, x_);
      }
      if (!of_weight) return;
      transform(Transform::kInput, c_.input, bands, inputs_, x_);
      multiply_points([&](std::int64_t p) {
        return gemm::Product<T>{
            out_, in_, rows, y_.point(p).transposed(), x_.point(p), of_weights.point(p), bands.begin > 0};
      });
    });
    if (of_weight) transform(Transform::kWeightGradient, gradients.weight, {0, out_}, kFilters, of_weights);
    if (gradients.bias.defined()) gradients.bias.add_(of_output.sum({0, 2, 3}));
  }

 private:
  void for_each_chunk(const auto& action) const {
    for (std::int64_t first = 0; first < bands_; first += at_a_time_) {
      const Range bands{first, std::min(at_a_time_, bands_ - first)};
      action(bands, bands.size * outputs_.across);
    }
  }

  const Convolution& c_;
  std::int64_t in_;
  std::int64_t out_;
  Tiling outputs_;
  Tiling inputs_;
  std::int64_t bands_;
  std::int64_t at_a_time_;
  Spectrum<T> weights_;
  Spectrum<T> x_;  // transformed input, or its gradient
  Spectrum<T> y_;  // transformed output, or its gradient
};

constexpr ConvolutionMethod kByWinograd{
    .forward =
        [](const Convolution& c, const at::Tensor& output) {
          with_element_type(output, [&]<typename T>(T) { Winograd<T>(c).forward(output); });
        },
    .backward =
        [](const Convolution& c, const at::Tensor& of_output, const ConvolutionGradients& gradients) {
          with_element_type(of_output, [&]<typename T>(T) { Winograd<T>(c).backward(of_output, gradients); });
        },
};

}  // namespace

bool suits_winograd(const Convolution& convolution) {
  const at::Tensor& weight = convolution.weight;
  const bool wide = weight.size(0) + weight.size(1) >= kLeastChannelsInAndOut &&
                    std::gcd(weight.size(0), weight.size(1)) % tiles::kChannelMultiple == 0;
  const std::int64_t pixels = convolution.output_size(0) * convolution.output_size(1);
  const std::int64_t squares =
      tiles_along(convolution.output_size(0)) * tiles_along(convolution.output_size(1));
  const bool mostly_filled = 2 * pixels > squares * tiles::kOutputSide * tiles::kOutputSide;
  constexpr Convolution::Pair kOnes{1, 1};
  return weight.size(2) == 3 && weight.size(3) == 3 && convolution.stride == kOnes &&
         convolution.dilation == kOnes && wide && mostly_filled &&
         convolution.input.size(0) * pixels >= kLeastPixels && lanes::count<float>() >= lanes::kLeast;
}

at::Tensor convolve_winograd(const Convolution& convolution) {
  return convolve_by(kByWinograd, convolution, output_shape_of(convolution));
}

}  // namespace lockstep
