#include <cstdio>
// jpeglib.h needs FILE, and jerror.h needs jpeglib.h.
#include <jpeglib.h>
//
#include <jerror.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "base/error.h"
#include "loader/image/decode.h"
#include "loader/image/orientation.h"

namespace lockstep {
namespace {

// A crafted progressive file can hold thousands of scans, each a pass over the whole image.
constexpr int kMaxScans = 500;
// DCT scaling has a cruder filter than resize(), so at least this factor is left to resize().
constexpr double kLeastResizeFactor = 1.5;
// Cameras write these oddities, which leave the pixels intact.
constexpr std::array kHarmlessWarnings{JWRN_JFIF_MAJOR, JWRN_NOT_SEQUENTIAL, JWRN_ADOBE_XFORM,
                                       JWRN_EXTRANEOUS_DATA};

[[noreturn]] void throw_message(j_common_ptr common) {
  std::array<char, JMSG_LENGTH_MAX> text{};
  common->err->format_message(common, text.data());
  throw bad_input("{}", text.data());
}

void refuse_damage(j_common_ptr common, int level) {
  if (level < 0 && std::ranges::count(kHarmlessWarnings, common->err->msg_code) == 0) throw_message(common);
}

void limit_scans(j_common_ptr common) {
  if (reinterpret_cast<j_decompress_ptr>(common)->input_scan_number > kMaxScans)
    throw bad_input("it has more than {} scans", kMaxScans);
}

// Returns the pixel range that resizing `window` to `side` reads, with a margin for chroma upsampling.
std::pair<JDIMENSION, JDIMENSION> needed_range(Interval window, int side, JDIMENSION extent) {
  const double margin = (window.length / side) + 3;
  return {static_cast<JDIMENSION>(std::max(0.0, window.begin - margin)),
          std::min(extent, static_cast<JDIMENSION>(std::ceil(window.end() + margin)))};
}

// Converts CMYK to RGB in place. Files store their inks inverted, following Adobe.
void inks_to_rgb(Pixels& pixels) {
  for (std::size_t i = 0; i < pixels.size() / 4; ++i) {
    const unsigned black = pixels[(4 * i) + 3];
    for (std::size_t c = 0; c < 3; ++c) pixels[(3 * i) + c] = ((pixels[(4 * i) + c] * black) + 127) / 255;
  }
}

// libjpeg's error handlers must not return, so ours throw exceptions through its frames.
class Decoder {
 public:
  Decoder() {
    state_.err = jpeg_std_error(&errors_);
    errors_.error_exit = throw_message;
    errors_.emit_message = refuse_damage;
    jpeg_create_decompress(&state_);
    state_.progress = &progress_;
  }
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;
  ~Decoder() { jpeg_destroy_decompress(&state_); }

  ImageShape read_header(std::string_view bytes, bool keep_exif) {
    jpeg_mem_src(&state_, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
    if (keep_exif) jpeg_save_markers(&state_, JPEG_APP0 + 1, 0xffff);
    jpeg_read_header(&state_, TRUE);
    if (state_.data_precision != 8)
      throw bad_input("it has {} bits per sample, not 8", state_.data_precision);
    // Only reading to the end shows whether a file without an end marker is whole.
    may_stop_early_ = bytes.ends_with("\xff\xd9");
    return checked_shape(state_.image_height, state_.image_width, state_.num_components == 1 ? 1 : 3);
  }

  int orientation() const {
    for (const jpeg_marker_struct* marker = state_.marker_list; marker != nullptr; marker = marker->next) {
      const std::string_view segment(reinterpret_cast<const char*>(marker->data), marker->data_length);
      if (segment.starts_with("Exif")) return exif_orientation(segment);
    }
    return 1;
  }

  Patch read(Window window, int side, Pixels& storage) {
    const double shrinkage = std::min(window.rows.length, window.columns.length) / side;
    unsigned divisor = 1;
    while (divisor < DCTSIZE && shrinkage >= 2 * divisor * kLeastResizeFactor) divisor *= 2;
    state_.scale_num = 1;
    state_.scale_denom = divisor;
    for (Interval* axis : {&window.rows, &window.columns})
      *axis = {axis->begin / divisor, axis->length / divisor};
    jpeg_start_decompress(&state_);
    const int components = state_.output_components;
    if (components == 2 || components > 4) throw bad_input("it has {} colour components", components);

    auto [top, bottom] = needed_range(window.rows, side, state_.output_height);
    auto [left, right] = needed_range(window.columns, side, state_.output_width);
    if (!may_stop_early_) bottom = state_.output_height;
    JDIMENSION width = right - left;
    jpeg_crop_scanline(&state_, &left, &width);
    if (top > 0) jpeg_skip_scanlines(&state_, top);

    const std::size_t pitch = std::size_t{width} * components;
    storage.resize(pitch * (bottom - top));
    std::vector<JSAMPROW> rows(bottom - top);
    for (std::size_t y = 0; y < rows.size(); ++y) rows[y] = &storage[y * pitch];
    while (state_.output_scanline < bottom)
      jpeg_read_scanlines(&state_, &rows[state_.output_scanline - top], bottom - state_.output_scanline);
    if (components == 4) inks_to_rgb(storage);

    window.rows.begin -= top;
    window.columns.begin -= left;
    return {{checked_shape(bottom - top, width, std::min(components, 3)), storage.data()}, window};
  }

 private:
  jpeg_error_mgr errors_{};
  jpeg_progress_mgr progress_{.progress_monitor = limit_scans};
  jpeg_decompress_struct state_{};
  bool may_stop_early_ = false;
};

}  // namespace

Patch decode_jpeg(std::string_view bytes, const Framing& framing, bool upright, Pixels& storage) {
  Decoder decoder;
  const ImageShape shape = decoder.read_header(bytes, upright);
  const int orientation = decoder.orientation();
  if (orientation == 1) return decoder.read(framing.choose(shape), framing.side, storage);

  Pixels stored;
  const Patch whole = decoder.read(whole_image(shape), std::min(shape.height, shape.width), stored);
  const ImageView image = turn_upright(whole.image, orientation, storage);
  return {image, framing.choose(image.shape)};
}

}  // namespace lockstep
