#include <ATen/Parallel.h>

#include <algorithm>
#include <ranges>

#include "loader/sample_order.h"
#include "worker/kernels/convolution_node.h"
#include "worker/kernels/products.h"

// This file runs a convolution as a matrix product (im2col), with a row for each output pixel's patch.
namespace lockstep {
namespace {

// Patches are made a chunk at a time, so that they are still in the cache when they are multiplied. Each
// chunk packs the weights again, which takes kLeastChunkRows to amortise.
constexpr std::int64_t kChunkBytes = 256 << 10;
constexpr std::int64_t kLeastChunkRows = 384;
// With this many channels or more, the matrix product hides the cost of copying the patches.
constexpr std::int64_t kLeastStridedChannels = 128;

// Views a channels-last tensor as [N x H x W, C].
at::Tensor as_pixels(const at::Tensor& images) {
  return images.as_strided({images.numel() / images.size(1), images.size(1)}, {images.size(1), 1});
}

// Views a channels-last weight as [O, kH x kW x C].
at::Tensor as_filters(const at::Tensor& weight) {
  const std::int64_t length = weight.numel() / weight.size(0);
  return weight.as_strided({weight.size(0), length}, {length, 1});
}

template <typename T>
void add_run(const T* __restrict from, T* __restrict to, std::int64_t length) {
  for (std::int64_t i = 0; i < length; ++i) to[i] += from[i];
}

// Patches describes the patches of images with the sizes of `large`, one for each pixel of `small`.
class Patches {
 public:
  Patches(const Convolution& c, const at::Tensor& large, const at::Tensor& small)
      : c_(c),
        channels_(large.size(1)),
        image_{large.size(2), large.size(3)},
        grid_{small.size(2), small.size(3)},
        kernel_{c.weight.size(2), c.weight.size(3)},
        count_(small.size(0) * grid_[0] * grid_[1]),
        length_(kernel_[0] * kernel_[1] * channels_),
        are_pixels_(length_ == channels_ && c.stride == Convolution::Pair{1, 1} && image_ == grid_ &&
                    c.padding == Convolution::Pair{0, 0}) {}

  // Calls `use` with each chunk of patches and its range of patch numbers.
  void unfold(const at::Tensor& images, const auto& use) const {
    if (are_pixels_) return use(as_pixels(images), Range{0, count_});
    for_each_chunk([&](const at::Tensor& chunk, Range rows) {
      at::parallel_for(0, rows.size, 64, [&](std::int64_t begin, std::int64_t end) {
        with_element_type(chunk, [&]<typename T>(T) {
          T* const first = chunk.data_ptr<T>() + (begin * length_);
          const T* const pixels = images.const_data_ptr<T>();
          T* filled = first;
          for_each_run({rows.begin + begin, end - begin},
                       [&](std::int64_t place, std::int64_t pixel, std::int64_t length) {
                         if (filled < first + place) std::fill(filled, first + place, 0);
                         filled = std::copy_n(pixels + (pixel * channels_), length, first + place);
                       });
          std::fill(filled, first + ((end - begin) * length_), 0);
        });
      });
      use(chunk, rows);
    });
  }

  // Applies the transpose of unfold(): `make` fills each chunk, and `images` become the sums of the patches.
  void fold(const at::Tensor& images, const auto& make) const {
    if (are_pixels_) return make(as_pixels(images), Range{0, count_});
    std::int64_t cleared = 0;  // Each image row is zeroed just before its first patch is added.
    const at::Tensor lines = as_pixels(images).view({-1, image_[1] * channels_});
    for_each_chunk([&](const at::Tensor& chunk, Range rows) {
      make(chunk, rows);
      const std::int64_t last = rows.begin + rows.size - 1;
      const std::int64_t end = last + 1 == count_ ? lines.size(0) : line_of(last, kernel_[0] - 1) + 1;
      if (end > cleared) lines.slice(0, std::exchange(cleared, end), end).zero_();
      // Patches overlap, so the threads divide the images' rows and not the patches.
      at::parallel_for(line_of(rows.begin, 0), end, 2, [&](std::int64_t top, std::int64_t bottom) {
        const Range covering = reaching(rows, top, bottom);
        with_element_type(chunk, [&]<typename T>(T) {
          const T* const patches = chunk.const_data_ptr<T>() + ((covering.begin - rows.begin) * length_);
          T* const pixels = images.data_ptr<T>();
          for_each_run(covering, [&](std::int64_t place, std::int64_t pixel, std::int64_t length) {
            if (pixel >= top * image_[1] && pixel < bottom * image_[1])
              add_run(patches + place, pixels + (pixel * channels_), length);
          });
        });
      });
    });
  }

 private:
  void for_each_chunk(const auto& action) const {
    const std::int64_t most =
        at::get_num_threads() * std::max(kLeastChunkRows, kChunkBytes / (length_ * c_.weight.element_size()));
    const std::int64_t rows = divide_up(count_, divide_up(count_, most));
    const at::Tensor chunk = c_.weight.new_empty({rows, length_});
    for (std::int64_t first = 0; first < count_; first += rows) {
      const Range some{first, std::min(rows, count_ - first)};
      action(chunk.narrow(0, 0, some.size), some);
    }
  }

  std::int64_t position(int axis, std::int64_t output, std::int64_t tap) const {
    return (output * c_.stride[axis]) - c_.padding[axis] + (tap * c_.dilation[axis]);
  }

  // Returns the image row, numbered across all images, that is nearest to row `tap` of a patch.
  std::int64_t line_of(std::int64_t patch, std::int64_t tap) const {
    return (patch / (grid_[0] * grid_[1]) * image_[0]) +
           std::clamp<std::int64_t>(position(0, patch / grid_[1] % grid_[0], tap), 0, image_[0] - 1);
  }

  // Returns those of `patches` that may cover a row from `top` up to `bottom`.
  Range reaching(Range patches, std::int64_t top, std::int64_t bottom) const {
    const auto all = std::views::iota(patches.begin, patches.begin + patches.size);
    const auto count_above = [&](std::int64_t tap, std::int64_t line) -> std::int64_t {
      return std::ranges::partition_point(all, [&](std::int64_t i) { return line_of(i, tap) < line; }) -
             all.begin();
    };
    const std::int64_t skipped = count_above(kernel_[0] - 1, top);
    return {patches.begin + skipped, count_above(0, bottom) - skipped};
  }

  // Calls `visit(offset in patches, pixel, length)` for each piece that is contiguous in patch and image.
  void for_each_run(Range patches, const auto& visit) const {
    const std::int64_t taps_at_once = c_.dilation[1] == 1 ? kernel_[1] : 1;
    std::int64_t x = patches.begin % grid_[1];
    std::int64_t y = patches.begin / grid_[1] % grid_[0];
    std::int64_t image = patches.begin / grid_[1] / grid_[0];
    for (std::int64_t i = 0; i < patches.size; ++i, ++x) {
      if (x == grid_[1]) std::tie(x, y) = std::pair(0, y + 1);
      if (y == grid_[0]) std::tie(y, image) = std::pair(0, image + 1);
      for (std::int64_t ky = 0; ky < kernel_[0]; ++ky) {
        const std::int64_t row = position(0, y, ky);
        for (std::int64_t kx = 0; kx < kernel_[1] && row >= 0 && row < image_[0]; kx += taps_at_once) {
          const std::int64_t left = position(1, x, kx);
          const std::int64_t begin = std::max<std::int64_t>(left, 0);
          const std::int64_t end = std::min(left + taps_at_once, image_[1]);
          if (begin >= end) continue;
          visit((i * length_) + (((ky * kernel_[1]) + kx + begin - left) * channels_),
                (((image * image_[0]) + row) * image_[1]) + begin, (end - begin) * channels_);
        }
      }
    }
  }

  const Convolution& c_;
  std::int64_t channels_;
  Convolution::Pair image_;
  Convolution::Pair grid_;
  Convolution::Pair kernel_;
  std::int64_t count_;
  std::int64_t length_;
  bool are_pixels_;
};

at::Tensor pixels_of(const at::Tensor& images, Range rows) {
  return as_pixels(images).narrow(0, rows.begin, rows.size);
}

// Computes small = (the patches of large) x the filters.
void multiply_patches(const Convolution& c, const at::Tensor& large, const at::Tensor& small,
                      const at::Tensor& bias = {}) {
  Patches(c, large, small).unfold(large, [&](const at::Tensor& patches, Range rows) {
    multiply_into(pixels_of(small, rows), patches, as_filters(c.weight).t(), {.bias = bias});
  });
}

void spread_to_patches(const Convolution& c, const at::Tensor& large, const at::Tensor& small) {
  Patches(c, large, small).fold(large, [&](const at::Tensor& patches, Range rows) {
    multiply_into(patches, pixels_of(small, rows), as_filters(c.weight));
  });
}

void correlate_patches(const Convolution& c, const at::Tensor& large, const at::Tensor& small,
                       const at::Tensor& filters, const at::Tensor& sums_of_small = {}) {
  Patches(c, large, small).unfold(large, [&](const at::Tensor& patches, Range rows) {
    multiply_into(as_filters(filters), pixels_of(small, rows).t(), patches,
                  {.accumulates = rows.begin > 0, .left_sums = sums_of_small});
  });
}

constexpr ConvolutionMethod kByPatches{
    .forward = [](const Convolution& c,
                  const at::Tensor& output) { multiply_patches(c, c.input, output, c.bias); },
    .backward =
        [](const Convolution& c, const at::Tensor& of_output, const ConvolutionGradients& gradients) {
          if (gradients.weight.defined())
            correlate_patches(c, c.input, of_output, gradients.weight, gradients.bias);
          if (gradients.input.defined()) spread_to_patches(c, gradients.input, of_output);
        },
};

constexpr ConvolutionMethod kTransposedByPatches{
    .forward =
        [](const Convolution& c, const at::Tensor& output) {
          spread_to_patches(c, output, c.input);
          if (c.bias.defined()) as_pixels(output).add_(c.bias);
        },
    .backward =
        [](const Convolution& c, const at::Tensor& of_output, const ConvolutionGradients& gradients) {
          if (gradients.weight.defined()) correlate_patches(c, of_output, c.input, gradients.weight);
          if (gradients.bias.defined()) gradients.bias.add_(as_pixels(of_output).sum(0));
          if (gradients.input.defined()) multiply_patches(c, of_output, gradients.input);
        },
};

}  // namespace

// Overlapping patches are a copy several times the input's size, which LibTorch's direct method avoids. But
// the direct method has to reorder the weights, and is slow with strides.
bool suits_patches(const Convolution& convolution) {
  const Convolution& c = convolution;
  const std::int64_t channels = std::min(c.weight.size(0), c.weight.size(1));
  const bool overlap = c.weight.size(2) > c.stride[0] || c.weight.size(3) > c.stride[1];
  return !overlap || c.input.size(0) * c.output_size(0) * c.output_size(1) <= channels ||
         (c.stride[0] * c.stride[1] > 1 && channels >= kLeastStridedChannels);
}

at::Tensor convolve_patches(const Convolution& convolution) {
  return convolve_by(kByPatches, convolution, output_shape_of(convolution));
}

at::Tensor convolve_transposed(const Convolution& convolution, Convolution::Pair output_size) {
  return convolve_by(kTransposedByPatches, convolution,
                     {convolution.input.size(0), convolution.weight.size(1), output_size[0], output_size[1]});
}

}  // namespace lockstep
