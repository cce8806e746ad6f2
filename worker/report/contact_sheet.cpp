#include "worker/report/contact_sheet.h"

#include <algorithm>

#include "base/text.h"
#include "loader/image/decode.h"
#include "loader/image/transforms.h"
#include "loader/sample_order.h"

namespace lockstep {
namespace {

constexpr int kSheetColumns = 8;
constexpr int kTileSide = 128;

// Scales by nearest neighbour, so that small images stay sharp, and keeps the aspect ratio.
void draw_tile(const Picture& picture, int left, int top, Picture& sheet) {
  Pixels converted;
  const ImageView image = convert_channels({picture.shape, picture.pixels.data()}, 3, converted);
  const std::size_t longer = std::max(image.shape.height, image.shape.width);
  for (std::size_t y = 0; y * longer < std::size_t{kTileSide} * image.shape.height; ++y) {
    for (std::size_t x = 0; x * longer < std::size_t{kTileSide} * image.shape.width; ++x) {
      const std::size_t from = (y * longer / kTileSide * image.shape.width) + (x * longer / kTileSide);
      std::copy_n(image.pixels + (3 * from), 3,
                  &sheet.pixels[3 * (((top + y) * sheet.shape.width) + left + x)]);
    }
  }
}

}  // namespace

void write_contact_sheet(const fs::path& page, const std::vector<Example>& examples) {
  const int width = examples.front().mask ? 2 * kTileSide : kTileSide;
  const auto rows = static_cast<int>(divide_up(std::ssize(examples), kSheetColumns));
  Picture sheet{{rows * kTileSide, kSheetColumns * width, 3}};
  sheet.pixels.resize(sheet.shape.bytes());
  const fs::path grid = fs::path(page).replace_extension(".png");
  std::string html = fmt::format(
      "<!doctype html>\n<meta charset=utf-8>\n<title>Training samples</title>\n<style>\n"
      "body {{ font: 13px system-ui, sans-serif; display: flex; flex-wrap: wrap; }}\n"
      "figure {{ margin: 6px; width: {0}px; overflow-wrap: anywhere; }}\n"
      "figure div {{ height: {1}px; background-image: url({2}); }}\n</style>\n",
      width, kTileSide, grid.filename().string());
  for (int i = 0; const auto& [image, mask, label] : examples) {
    const int left = i % kSheetColumns * width;
    const int top = i++ / kSheetColumns * kTileSide;
    draw_tile(image, left, top, sheet);
    if (mask && width > kTileSide) draw_tile(*mask, left + kTileSide, top, sheet);
    html += fmt::format(
        "<figure><div style='background-position: -{}px -{}px'></div><figcaption>{}</figcaption></figure>\n",
        left, top, html_text(label));
  }
  make_folder(page.parent_path());
  write_atomically(grid, encode_png({sheet.shape, sheet.pixels.data()}));
  write_atomically(page, html);
}

}  // namespace lockstep
