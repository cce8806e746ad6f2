#include "base/text.h"

#include <gmock/gmock.h>

#include "base/error.h"

namespace lockstep {
namespace {

using namespace std::string_literals;

auto refuses(const std::string& words) {
  return ::testing::ThrowsMessage<Error>(::testing::HasSubstr(words));
}

TEST(Text, IsDecodedFromUtf16AndWindows1252) {
  EXPECT_EQ(decode_text("\xff\xfe\xe9\0\r\0\n\0\x3d\xd8\x42\xde"s, "f"), "é\n🙂");
  EXPECT_EQ(decode_text("\xfe\xff\0\xe9"s, "f"), "é");
  EXPECT_EQ(decode_text("caf\xe9 \x80", "f"), "café €");
}

TEST(Text, ThatNoEncodingExplainsIsRefusedByLine) {
  EXPECT_THAT([] { decode_text("é é\n\xc0\xaf", "f"); }, refuses("f:2: this line is not UTF-8"))
      << "an overlong /";
  EXPECT_THAT([] { decode_text("caf\xe9\n\n\x81", "f"); },
              refuses("f:3: this line is neither UTF-8 nor Windows-1252"));
  EXPECT_THAT([] { decode_text("\xff\xfe\n\0\x3d\xd8"s, "f"); }, refuses("f:2:"))
      << "half of a surrogate pair";
}

TEST(Text, KeepsAFormFeedInItsWord) {
  EXPECT_THAT(split(" a\t \fb \f", " "), ::testing::ElementsAre("a", "\fb", "\f"));
}

}  // namespace
}  // namespace lockstep
