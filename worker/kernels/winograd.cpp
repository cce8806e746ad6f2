#include <ATen/Parallel.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>

#include "loader/sample_order.h"
#include "worker/kernels/convolution.h"
#include "worker/kernels/lanes.h"
#include "worker/kernels/tiles.h"

// A 3x3 convolution as 36 matrix products, with a quarter of the direct method's multiplications:
// transformed tiles [tiles, C] times transformed weights [C, O], once for each point of a 6x6 tile.
namespace lockstep {
namespace {

using tiles::kPoints;
using tiles::Transform;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

constexpr std::int64_t kLeastChannels = 32;
// With fewer, transforming the weights costs more than the products save.
constexpr std::int64_t kLeastTiles = 32;
// Images are taken a few at a time, so that their transforms are still in the cache when they are multiplied.
constexpr std::int64_t kTilesAtATime = 256;

std::int64_t tiles_along(std::int64_t extent) { return divide_up(extent, tiles::kOutputSide); }

// [row][point][channel]. The gap after each row keeps a point's rows out of the same cache sets.
class Spectrum {
 public:
  Spectrum(std::int64_t rows, std::int64_t channels, const at::Tensor& like)
      : channels_(channels),
        storage_(at::empty({rows, (kPoints * channels) + tiles::kChannelMultiple}, like.options())) {}

  at::Tensor point(std::int64_t index, std::int64_t rows) const {
    return storage_.as_strided({rows, channels_}, {storage_.stride(0), 1}, index * channels_);
  }

  template <typename T>
  tiles::Square<T> square(std::int64_t row) const {
    tiles::Square<T> places;
    T* first = static_cast<T*>(storage_.data_ptr()) + (row * storage_.stride(0));
    for (int i = 0; i < kPoints; ++i) places[i] = first + (i * channels_);
    return places;
  }

 private:
  std::int64_t channels_;
  at::Tensor storage_;
};

// How the pixels of a channels-last tensor are cut into squares.
struct Tiling {
  std::int64_t down;
  std::int64_t across;
  int side;
  Convolution::Pair padding{0, 0};
};

// Transforms between the squares of images [first, first + count) and the rows of `spectrum`. A thread takes
// whole images, since neighbouring squares may add to the same pixels.
template <typename T>
void transform_images(Transform which, const at::Tensor& pixels, Range images, const Tiling& tiling,
                      const Spectrum& spectrum) {
  const bool into_spectrum =
      which == Transform::kInput || which == Transform::kWeight || which == Transform::kOutputGradient;
  const std::int64_t channels = pixels.size(1);
  const std::int64_t height = pixels.size(2);
  const std::int64_t width = pixels.size(3);
  at::parallel_for(0, images.size, 1, [&](std::int64_t begin, std::int64_t end) {
    std::vector<T> outside(channels);  // zeros to read, or a place for what falls off the edge
    tiles::Square<T> square{};
    for (std::int64_t row = begin * tiling.down * tiling.across; row < end * tiling.down * tiling.across;
         ++row) {
      const std::int64_t image = images.begin + (row / (tiling.down * tiling.across));
      const std::int64_t top = (row / tiling.across % tiling.down * tiles::kOutputSide) - tiling.padding[0];
      const std::int64_t left = (row % tiling.across * tiles::kOutputSide) - tiling.padding[1];
      T* const origin = static_cast<T*>(pixels.data_ptr()) + (image * height * width * channels);
      auto place = square.begin();
      for (std::int64_t y = top; y < top + tiling.side; ++y) {
        for (std::int64_t x = left; x < left + tiling.side; ++x)
          *place++ = y >= 0 && y < height && x >= 0 && x < width ? origin + (((y * width) + x) * channels)
                                                                 : outside.data();
      }
      const tiles::Square<T> points = spectrum.square<T>(row);
      tiles::transform(which, into_spectrum ? square : points, into_spectrum ? points : square, channels);
    }
  });
}

void transform(Transform which, const at::Tensor& pixels, Range images, const Tiling& tiling,
               const Spectrum& spectrum) {
  (pixels.scalar_type() == at::kDouble ? transform_images<double>
                                       : transform_images<float>)(which, pixels, images, tiling, spectrum);
}

void for_each_point(const std::function<void(std::int64_t)>& multiply) {
  at::parallel_for(0, kPoints, 1, [&](std::int64_t begin, std::int64_t end) {
    const at::AutoDispatchBelowADInplaceOrView plain;
    for (std::int64_t point = begin; point < end; ++point) multiply(point);
  });
}

void product_into(at::Tensor result, const at::Tensor& left, const at::Tensor& right, bool adding = false) {
  at::addmm_out(result, result, left, right, adding ? 1 : 0, 1);
}

// The shapes of one convolution, and its transformed weights.
struct Layer {
  Layer(const at::Tensor& input, const at::Tensor& weight, Convolution::Pair padding)
      : samples(input.size(0)),
        in(weight.size(1)),
        out(weight.size(0)),
        output_shape{samples, out, input.size(2) + (2 * padding[0]) - 2,
                     input.size(3) + (2 * padding[1]) - 2},
        outputs{tiles_along(output_shape[2]), tiles_along(output_shape[3]), tiles::kOutputSide},
        inputs{outputs.down, outputs.across, tiles::kSide, padding},
        at_a_time(std::min(samples,
                           std::max<std::int64_t>(at::get_num_threads(), divide_up(kTilesAtATime, rows(1))))),
        weights(out, in, weight) {
    transform(Transform::kWeight, weight.contiguous(at::MemoryFormat::ChannelsLast), {0, out}, kFilters,
              weights);
  }

  std::int64_t rows(std::int64_t images) const { return images * outputs.down * outputs.across; }
  Range images_from(std::int64_t first) const { return {first, std::min(at_a_time, samples - first)}; }

  static constexpr Tiling kFilters{1, 1, 3};  // a filter is an image of one square
  std::int64_t samples;
  std::int64_t in;
  std::int64_t out;
  std::array<std::int64_t, 4> output_shape;
  Tiling outputs;
  Tiling inputs;
  std::int64_t at_a_time;
  Spectrum weights;
};

at::Tensor empty_channels_last(at::IntArrayRef shape, const at::Tensor& like) {
  return at::empty(shape, like.options(), at::MemoryFormat::ChannelsLast);
}

class Winograd : public torch::autograd::Function<Winograd> {
 public:
  static at::Tensor forward(AutogradContext* autograd, const at::Tensor& input, const at::Tensor& weight,
                            Convolution::Pair padding) {
    const Layer layer(input, weight, padding);
    at::Tensor output = empty_channels_last(layer.output_shape, input);
    const Spectrum x(layer.rows(layer.at_a_time), layer.in, input);
    const Spectrum y(layer.rows(layer.at_a_time), layer.out, input);
    for (std::int64_t first = 0; first < layer.samples; first += layer.at_a_time) {
      const Range images = layer.images_from(first);
      const std::int64_t rows = layer.rows(images.size);
      transform(Transform::kInput, input, images, layer.inputs, x);
      for_each_point([&](std::int64_t p) {
        product_into(y.point(p, rows), x.point(p, rows), layer.weights.point(p, layer.out).t());
      });
      transform(Transform::kOutput, output, images, layer.outputs, y);
    }
    // Not the transforms, which are up to four times as large, and cheap to make again.
    autograd->save_for_backward({input, weight});
    autograd->saved_data["padding"] = std::vector(padding.begin(), padding.end());
    return output;
  }

  static variable_list backward(AutogradContext* autograd, const variable_list& gradients) {
    const variable_list saved = autograd->get_saved_variables();
    const at::Tensor& input = saved[0];
    const auto padding = autograd->saved_data["padding"].toIntVector();
    const Layer layer(input, saved[1], {padding[0], padding[1]});
    const at::Tensor gradient = gradients[0].contiguous(at::MemoryFormat::ChannelsLast);
    const at::Tensor input_gradient =
        autograd->needs_input_grad(0) ? empty_channels_last(input.sizes(), input).zero_() : at::Tensor();
    const at::Tensor weight_gradient =
        autograd->needs_input_grad(1) ? empty_channels_last(saved[1].sizes(), input) : at::Tensor();

    const Spectrum x(layer.rows(layer.at_a_time), layer.in, input);
    const Spectrum dy(layer.rows(layer.at_a_time), layer.out, input);
    // With all images at once, each point's gradient can take the place of its weights, while that is in the
    // cache.
    const Spectrum dw =
        layer.at_a_time == layer.samples ? layer.weights : Spectrum(layer.out, layer.in, input);
    const Spectrum dx(layer.rows(layer.at_a_time), layer.in, input);
    for (std::int64_t first = 0; first < layer.samples; first += layer.at_a_time) {
      const Range images = layer.images_from(first);
      const std::int64_t rows = layer.rows(images.size);
      transform(Transform::kOutputGradient, gradient, images, layer.outputs, dy);
      if (weight_gradient.defined()) transform(Transform::kInput, input, images, layer.inputs, x);
      for_each_point([&](std::int64_t p) {
        if (input_gradient.defined())
          product_into(dx.point(p, rows), dy.point(p, rows), layer.weights.point(p, layer.out));
        if (weight_gradient.defined())
          product_into(dw.point(p, layer.out), dy.point(p, rows).t(), x.point(p, rows), first > 0);
      });
      if (input_gradient.defined())
        transform(Transform::kInputGradient, input_gradient, images, layer.inputs, dx);
    }
    if (weight_gradient.defined())
      transform(Transform::kWeightGradient, weight_gradient, {0, layer.out}, Layer::kFilters, dw);
    return {input_gradient, weight_gradient, {}};
  }
};

}  // namespace

bool suits_winograd(const Convolution& convolution) {
  const at::Tensor& weight = convolution.weight;
  const auto wide = [](std::int64_t channels) {
    return channels >= kLeastChannels && channels % tiles::kChannelMultiple == 0;
  };
  const std::int64_t pixels = convolution.output_size(0) * convolution.output_size(1);
  const std::int64_t squares =
      tiles_along(convolution.output_size(0)) * tiles_along(convolution.output_size(1));
  const bool mostly_filled = 3 * pixels >= 2 * squares * tiles::kOutputSide * tiles::kOutputSide;
  constexpr Convolution::Pair kOnes{1, 1};
  return weight.size(2) == 3 && weight.size(3) == 3 && convolution.stride == kOnes &&
         convolution.dilation == kOnes && wide(weight.size(0)) && wide(weight.size(1)) && mostly_filled &&
         convolution.input.size(0) * squares >= kLeastTiles && lanes::count<float>() >= lanes::kLeast;
}

at::Tensor convolve_winograd(const Convolution& convolution) {
  const at::Tensor output = Winograd::apply(convolution.input.contiguous(at::MemoryFormat::ChannelsLast),
                                            convolution.weight, convolution.padding);
  return convolution.bias.defined() ? output.add_(convolution.bias.view({-1, 1, 1})) : output;
}

}  // namespace lockstep
