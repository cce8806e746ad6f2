#include "loader/points/shapes.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "base/checksum.h"

namespace lockstep {
namespace {

constexpr double kJitter = 0.02;

Point operator-(const Point& a, const Point& b) { return {a[0] - b[0], a[1] - b[1], a[2] - b[2]}; }
double length_of(const Point& point) { return std::hypot(point[0], point[1], point[2]); }

// Returns the running sum of the triangles' areas, doubled.
std::vector<double> areas_of(const Cloud& mesh) {
  std::vector<double> sums;
  for (double sum = 0; const auto& [a, b, c] : mesh.triangles) {
    const Point u = mesh.points[b] - mesh.points[a];
    const Point v = mesh.points[c] - mesh.points[a];
    sums.push_back(sum += length_of({(u[1] * v[2]) - (u[2] * v[1]), (u[2] * v[0]) - (u[0] * v[2]),
                                     (u[0] * v[1]) - (u[1] * v[0])}));
  }
  return sums;
}

// Samples the surface, since a mesh's vertices crowd its corners and say little about its flat parts.
Point on_surface(const Cloud& mesh, const std::vector<double>& areas, Random& random) {
  const auto [a, b, c] =
      mesh.triangles[std::ranges::lower_bound(areas, random.uniform(0, areas.back())) - areas.begin()];
  const double from_a = std::sqrt(random.uniform(0, 1));
  const double towards_c = random.uniform(0, 1);
  Point point{};
  for (int axis = 0; axis < 3; ++axis) {
    point[axis] = std::lerp(mesh.points[a][axis],
                            std::lerp(mesh.points[b][axis], mesh.points[c][axis], towards_c), from_a);
  }
  return point;
}

void normalise(std::vector<Point>& points) {
  Point centre{};
  for (const Point& point : points) {
    for (int axis = 0; axis < 3; ++axis) centre[axis] += point[axis] / static_cast<double>(points.size());
  }
  double radius = 0;
  for (Point& point : points) radius = std::max(radius, length_of(point = point - centre));
  for (Point& point : points) {
    for (double& coordinate : point) coordinate = radius > 0 ? coordinate / radius : 0;
  }
}

void turn_and_jitter(std::vector<Point>& points, Random& random) {
  const double angle = random.uniform(0, 2 * std::numbers::pi);
  const double cosine = std::cos(angle);
  const double sine = std::sin(angle);
  for (Point& point : points) {
    point = {(cosine * point[0]) + (sine * point[2]), point[1], (cosine * point[2]) - (sine * point[0])};
    for (double& coordinate : point) coordinate += kJitter * random.normal();
  }
}

}  // namespace

Shapes::Shapes(ShapeList list, Options options) : list_(std::move(list)), options_(std::move(options)) {}

std::int64_t Shapes::size() const {
  return options_.noise_samples > 0 ? options_.noise_samples : std::ssize(list_.entries);
}

std::vector<Field> Shapes::fields() const {
  const Field points{Field::Type::kFloat32, {options_.points, 3}, "points"};
  if (options_.parts.empty()) return {points, {Field::Type::kInt64, {}, kTargetField}};
  return {points,
          {Field::Type::kInt64, {options_.points}, kTargetField},
          {Field::Type::kInt64, {2}, "part_range"}};
}

std::string Shapes::fingerprint() const {
  Checksum checksum;
  for (const ShapeList::Entry& entry : list_.entries)
    checksum.add(entry.points).add(bytes_of(std::span(&entry.category, 1)));
  return checksum.hex();
}

void Shapes::add_contents(Checksum& checksum) const {
  for (const ShapeList::Entry& entry : list_.entries) {
    checksum.add(size_and_time(list_.root / entry.points));
    if (!options_.parts.empty()) checksum.add(size_and_time(list_.root / entry.parts));
  }
}

Shapes::Loaded Shapes::load(std::int64_t id) const try {
  const ShapeList::Entry& entry = list_.entries[id];
  const fs::path file = list_.root / entry.points;
  Loaded shape{
      parse_cloud(read_file(file, kMaxCloudBytes), file.string(), list_.encoding), {}, entry.category};
  if (options_.parts.empty()) return shape;

  const fs::path labels = list_.root / entry.parts;
  shape.parts = parse_parts(read_file(labels, kMaxCloudBytes), labels.string(), list_.encoding);
  if (shape.parts.size() != shape.cloud.points.size())
    throw bad_input("{} has {} labels for {} points", labels.string(), shape.parts.size(),
                    shape.cloud.points.size());
  if (const std::int32_t last = std::ranges::max(shape.parts); last >= options_.parts[entry.category])
    throw bad_input("{} has a part {}, which no training shape of its category has", labels.string(),
                    last + 1);
  shape.cloud.triangles.clear();
  return shape;
} catch (const Error& error) {
  throw BadSample(error.what());
}

Shapes::Loaded Shapes::noise(std::int64_t id) const {
  Random random(Purpose::kGeneratedData, {size(), id});
  Loaded shape{{std::vector<Point>(options_.points)}, {}, random.below(std::ssize(list_.categories))};
  for (Point& point : shape.cloud.points) {
    std::ranges::generate(point, [&] { return random.uniform(-1, 1); });
    if (!options_.parts.empty())
      shape.parts.push_back(static_cast<std::int32_t>(random.below(options_.parts[shape.category])));
  }
  return shape;
}

void Shapes::read(SampleKey key, std::span<std::byte* const> places) const {
  const auto [cloud, parts, category] = options_.noise_samples > 0 ? noise(key.id) : load(key.id);
  auto* labels = reinterpret_cast<std::int64_t*>(places[1]);
  std::int64_t first_part = 0;
  if (parts.empty()) {
    *labels = category;
  } else {
    first_part = std::reduce(options_.parts.begin(), options_.parts.begin() + category);
    std::ranges::copy(std::array{first_part, first_part + options_.parts[category]},
                      reinterpret_cast<std::int64_t*>(places[2]));
  }

  Random random(Purpose::kPoints, {options_.seed, key.epoch, key.id});
  const std::vector<double> areas = areas_of(cloud);
  std::vector<Point> points(options_.points);
  for (Point& point : points) {
    const std::int64_t drawn = random.below(std::ssize(cloud.points));
    point = !areas.empty() && areas.back() > 0 ? on_surface(cloud, areas, random) : cloud.points[drawn];
    if (!parts.empty()) *labels++ = first_part + parts[drawn];
  }
  normalise(points);
  if (options_.augment) turn_and_jitter(points, random);
  for (auto* out = reinterpret_cast<float*>(places[0]); const Point& point : points)
    out = std::ranges::transform(point, out, [](double value) { return static_cast<float>(value); }).out;
}

}  // namespace lockstep
