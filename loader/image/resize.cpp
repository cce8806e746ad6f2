#include "loader/image/resize.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/vectorised.h"

namespace lockstep {
namespace {

// A quad holds a pixel and the first value of the next, so that RGB takes one vector operation.
using Quad = float __attribute__((vector_size(16)));
constexpr std::size_t kQuadSlack = 4;

// A filter covers one axis. Every output pixel has as many taps, so the loops' branches predict well.
struct Filter {
  std::ptrdiff_t taps = 0;
  std::vector<std::ptrdiff_t> first;
  std::vector<float> weights;
};

Filter triangle_filter(Interval window, int extent, bool cropped_first, int outputs, bool reversed) {
  const long low = cropped_first ? std::max(0L, std::lrint(std::floor(window.begin))) : 0;
  const long high = cropped_first ? std::min<long>(extent, std::lrint(std::ceil(window.end()))) : extent;
  const double scale = window.length / outputs;
  const double radius = std::max(scale, 1.0);

  Filter filter{std::min(high - low, std::lrint(std::ceil(2 * radius)))};
  filter.weights.resize(outputs * filter.taps);
  for (int i = 0; i < outputs; ++i) {
    const double centre = window.begin + (((reversed ? outputs - 1 - i : i) + 0.5) * scale);
    const long first = std::clamp(std::lround(centre - radius), low, high - filter.taps);
    filter.first.push_back(first);
    float* weights = &filter.weights[i * filter.taps];
    float total = 0;
    for (long t = 0; t < filter.taps; ++t) {
      const double distance = std::abs(static_cast<double>(first + t) + 0.5 - centre);
      total += weights[t] = static_cast<float>(std::max(0.0, 1 - (distance / radius)));
    }
    for (long t = 0; t < filter.taps; ++t) weights[t] /= total;
  }
  return filter;
}

LOCKSTEP_VECTORISED void blend_rows(const std::uint8_t* __restrict top, std::ptrdiff_t pitch,
                                    const float* weights, std::ptrdiff_t taps, std::ptrdiff_t count,
                                    float* __restrict out) {
  for (std::ptrdiff_t i = 0; i < count; ++i) out[i] = weights[0] * static_cast<float>(top[i]);
  for (std::ptrdiff_t t = 1; t < taps; ++t) {
    const float weight = weights[t];
    for (std::ptrdiff_t i = 0; i < count; ++i) out[i] += weight * static_cast<float>(top[(t * pitch) + i]);
  }
}

LOCKSTEP_VECTORISED void blend_columns(const float* line, const Filter& filter, std::ptrdiff_t channels,
                                       float* __restrict sums, std::uint8_t* __restrict out) {
  const std::ptrdiff_t taps = filter.taps;
  const std::ptrdiff_t width = std::ssize(filter.first);
  for (std::ptrdiff_t x = 0; x < width; ++x) {
    const float* source = line + (filter.first[x] * channels);
    Quad sum{0.5F, 0.5F, 0.5F, 0.5F};  // The halves make the conversion round.
    for (std::ptrdiff_t t = 0; t < taps; ++t) {
      Quad pixel;
      std::memcpy(&pixel, source + (t * channels), sizeof pixel);
      sum += filter.weights[(x * taps) + t] * pixel;
    }
    std::memcpy(sums + (x * channels), &sum, sizeof sum);  // The next pixel overwrites the excess.
  }
  for (std::ptrdiff_t i = 0; i < width * channels; ++i)
    out[i] = static_cast<std::uint8_t>(static_cast<int>(sums[i]));
}

}  // namespace

void resize(const Patch& patch, int height, int width, bool mirror, std::uint8_t* out) {
  const auto& [image, window] = patch;
  const std::ptrdiff_t channels = image.shape.channels;
  const Filter rows = triangle_filter(window.rows, image.shape.height, window.cropped_first, height, false);
  const Filter columns =
      triangle_filter(window.columns, image.shape.width, window.cropped_first, width, mirror);

  const std::ptrdiff_t pitch = image.shape.width * channels;
  const std::ptrdiff_t begin = std::ranges::min(columns.first) * channels;
  const std::ptrdiff_t end = (std::ranges::max(columns.first) + columns.taps) * channels;
  std::vector<float> line(end + kQuadSlack);
  std::vector<float> sums((width * channels) + kQuadSlack);
  for (std::ptrdiff_t y = 0; y < height; ++y) {
    blend_rows(image.pixels + (rows.first[y] * pitch) + begin, pitch, &rows.weights[y * rows.taps], rows.taps,
               end - begin, &line[begin]);
    blend_columns(line.data(), columns, channels, sums.data(), out + (y * width * channels));
  }
}

}  // namespace lockstep
