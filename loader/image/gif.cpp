#include <gif_lib.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <utility>

#include "base/error.h"
#include "loader/image/decode.h"

namespace lockstep {
namespace {

int take_gif_bytes(GifFileType* gif, GifByteType* out, int wanted) {
  auto& rest = *static_cast<std::string_view*>(gif->UserData);
  const std::size_t count = rest.copy(reinterpret_cast<char*>(out), wanted);
  rest.remove_prefix(count);
  return static_cast<int>(count);
}

void check_gif(int status) {
  if (status == GIF_ERROR) throw bad_input("its GIF data is damaged or truncated");
}

// Reads up to the first frame's pixels. Returns the colour to put around a frame that is smaller than the
// image, which is the frame's transparent colour or else the palette's first.
int find_first_frame(GifFileType* gif) {
  GraphicsControlBlock control{.TransparentColor = NO_TRANSPARENT_COLOR};
  while (true) {
    GifRecordType record{};
    check_gif(DGifGetRecordType(gif, &record));
    if (record == IMAGE_DESC_RECORD_TYPE) break;
    if (record != EXTENSION_RECORD_TYPE) throw bad_input("the file holds no image");
    int kind = 0;
    GifByteType* block = nullptr;
    check_gif(DGifGetExtension(gif, &kind, &block));
    if (kind == GRAPHICS_EXT_FUNC_CODE && block != nullptr) DGifExtensionToGCB(block[0], block + 1, &control);
    while (block != nullptr) check_gif(DGifGetExtensionNext(gif, &block));
  }
  check_gif(DGifGetImageDesc(gif));
  return std::max(control.TransparentColor, 0);
}

std::vector<int> rows_in_stored_order(const GifImageDesc& frame) {
  using Passes = std::vector<std::pair<int, int>>;  // (first row, step)
  std::vector<int> rows;
  for (const auto& [first, step] :
       frame.Interlace ? Passes{{0, 8}, {4, 8}, {2, 4}, {1, 2}} : Passes{{0, 1}}) {
    for (int row = first; row < frame.Height; row += step) rows.push_back(frame.Top + row);
  }
  return rows;
}

}  // namespace

// DGifSlurp() is avoided because it would decode every frame.
ImageView decode_gif(std::string_view bytes, Pixels& storage) {
  const std::unique_ptr<GifFileType, void (*)(GifFileType*)> gif(
      DGifOpen(&bytes, take_gif_bytes, nullptr), [](GifFileType* open) { DGifCloseFile(open, nullptr); });
  if (!gif) throw bad_input("its GIF header is damaged");
  const int background = find_first_frame(gif.get());
  const GifImageDesc& frame = gif->Image;
  const ImageShape shape = checked_shape(std::max(gif->SHeight, frame.Top + frame.Height),
                                         std::max(gif->SWidth, frame.Left + frame.Width), 3);
  Pixels indexes(shape.bytes() / 3, background);
  for (const std::size_t row : rows_in_stored_order(frame))
    check_gif(DGifGetLine(gif.get(), indexes.data() + (row * shape.width) + frame.Left, frame.Width));

  const ColorMapObject* palette = frame.ColorMap != nullptr ? frame.ColorMap : gif->SColorMap;
  if (palette == nullptr) throw bad_input("it has no palette");
  storage.assign(shape.bytes(), 0);
  for (std::size_t i = 0; i < indexes.size(); ++i) {
    if (std::cmp_less(indexes[i], palette->ColorCount))
      std::memcpy(&storage[3 * i], &palette->Colors[indexes[i]], 3);
  }
  return {shape, storage.data()};
}

}  // namespace lockstep
