#include "loader/formats/generated.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/random.h"

namespace lockstep {
namespace {

constexpr ImageShape kDigitShape{28, 28, 1};
constexpr std::int64_t kNoiseImages = 251;

// A segment's coordinates are in its digit's box, which runs from -1 to 1 on both axes.
struct Segment {
  double left, top, right, bottom;
};

// The segments run clockwise from the top, then comes the middle bar. Bit i of a digit lights segment i.
constexpr std::array<Segment, 7> kSegments{{{-1, -1, 1, -1},
                                            {1, -1, 1, 0},
                                            {1, 0, 1, 1},
                                            {-1, 1, 1, 1},
                                            {-1, 0, -1, 1},
                                            {-1, -1, -1, 0},
                                            {-1, 0, 1, 0}}};
constexpr std::array<unsigned, 10> kDigits{0x3f, 0x06, 0x5b, 0x4f, 0x66, 0x6d, 0x7d, 0x07, 0x7f, 0x6f};

void draw_digit(int digit, Random& random, std::uint8_t* out) {
  const double centre_x = random.uniform(10.5, 16.5);
  const double centre_y = random.uniform(11.5, 15.5);
  const double half_width = random.uniform(3.5, 6);
  const double half_height = random.uniform(7, 10);
  const double slant = random.uniform(-0.3, 0.3);
  const double stroke = random.uniform(1.2, 2.2);
  for (int row = 0; row < kDigitShape.height; ++row) {
    for (int column = 0; column < kDigitShape.width; ++column) {
      const double y = row - centre_y;
      const double x = column - centre_x + (slant * y);
      double distance = stroke;
      for (std::size_t i = 0; i < kSegments.size(); ++i) {
        if ((kDigits[digit] >> i & 1) == 0) continue;
        const Segment& s = kSegments[i];
        distance =
            std::min(distance, std::abs(x - std::clamp(x, s.left * half_width, s.right * half_width)) +
                                   std::abs(y - std::clamp(y, s.top * half_height, s.bottom * half_height)));
      }
      *out++ = static_cast<std::uint8_t>((155 * std::min(1.0, stroke - distance)) + random.uniform(0, 100));
    }
  }
}

}  // namespace

StoredData generate_digits(Split split, std::int64_t count) {
  Pixels pixels(count * kDigitShape.bytes());
  std::vector<std::int32_t> labels(count);
  for (std::int64_t id = 0; id < count; ++id) {
    Random random(Purpose::kGeneratedData, {static_cast<std::int64_t>(split), id});
    labels[id] = static_cast<std::int32_t>(random.below(std::ssize(kDigits)));
    draw_digit(labels[id], random, &pixels[id * kDigitShape.bytes()]);
  }
  return {std::make_shared<ImageArray>(kDigitShape, std::move(pixels)),
          class_targets(std::move(labels), std::ssize(kDigits))};
}

StoredData generate_noise(Split split, std::int64_t count, ImageShape shape, std::int64_t classes) {
  Random random(Purpose::kGeneratedData, {static_cast<std::int64_t>(split)});
  Pixels pixels(std::min(count, kNoiseImages) * shape.bytes());
  std::vector<std::int32_t> labels(count);
  std::ranges::generate(pixels, [&] { return random.below(256); });
  std::ranges::generate(labels, [&] { return random.below(classes); });
  return {std::make_shared<ImageArray>(shape, std::move(pixels)), class_targets(std::move(labels), classes)};
}

Column noise_column(Split split, std::int64_t count, std::string name, Element type, Shape row) {
  Random random(Purpose::kGeneratedData,
                {static_cast<std::int64_t>(split), static_cast<std::int64_t>(Checksum().add(name).value())});
  const auto draw = [&]<typename T>(Element element, T /*type*/) {
    std::vector<T> values(count + count_elements(row));
    for (T& value : values)
      value = static_cast<T>(is_floating(element) ? random.uniform(-1, 1) : random.uniform(0, 2));
    return array_of(element, std::move(values));
  };
  Array array = is_floating(type) ? draw(Element::kFloat32, float{}) : draw(Element::kUint8, std::uint8_t{});
  row.insert(row.begin(), count);
  array.strides = row_major_strides(row);
  array.strides[0] = 1;
  array.shape = std::move(row);
  return {std::move(name), std::move(array)};
}

}  // namespace lockstep
