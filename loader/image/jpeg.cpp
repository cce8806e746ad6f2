#include "loader/image/jpeg.h"

#include <turbojpeg.h>

#include <memory>
#include <new>

#include "base/error.h"

namespace lockstep {
namespace {

// A crafted progressive file can hold thousands of scans, each a pass over the whole image.
constexpr int kMaxScans = 500;

}  // namespace

ImageView decode_jpeg(std::string_view bytes, Pixels& storage) {
  if (!bytes.starts_with("\xff\xd8"))
    throw bad_input("{}", bytes.empty() ? "the file is empty" : "not a JPEG image");
  const std::unique_ptr<void, decltype(&tj3Destroy)> decoder(tj3Init(TJINIT_DECOMPRESS), tj3Destroy);
  if (!decoder) throw std::bad_alloc();
  const auto check = [&](int status) {
    if (status != 0) throw bad_input("{}", tj3GetErrorStr(decoder.get()));
  };
  check(tj3Set(decoder.get(), TJPARAM_STOPONWARNING, 1));
  check(tj3Set(decoder.get(), TJPARAM_SCANLIMIT, kMaxScans));

  const auto* data = reinterpret_cast<const unsigned char*>(bytes.data());
  check(tj3DecompressHeader(decoder.get(), data, bytes.size()));
  const ImageShape shape{tj3Get(decoder.get(), TJPARAM_JPEGHEIGHT), tj3Get(decoder.get(), TJPARAM_JPEGWIDTH),
                         3};
  if (shape.height < 1 || shape.width < 1) throw bad_input("the file holds no image");
  if (std::int64_t{shape.height} * shape.width > kMaxImagePixels) {
    throw bad_input("{}x{} is over the limit of {} pixels", shape.width, shape.height, kMaxImagePixels);
  }
  storage.resize(shape.bytes());
  check(tj3Decompress8(decoder.get(), data, bytes.size(), storage.data(), 0, TJPF_RGB));
  return {shape, storage.data()};
}

}  // namespace lockstep
