#include "base/text.h"

#include <gmock/gmock.h>

#include "base/error.h"

namespace lockstep {
namespace {

using namespace std::string_literals;

auto refuses(const std::string& words) {
  return ::testing::ThrowsMessage<Error>(::testing::HasSubstr(words));
}

TEST(Text, IsWhatItsByteOrderMarkSaysWhateverTheSetting) {
  EXPECT_EQ(decode_text("\xff\xfe\xe9\0\r\0\n\0\x3d\xd8\x42\xde"s, "f"), "é\n🙂");
  EXPECT_EQ(decode_text("\xfe\xff\0\xe9"s, "f", "gbk"), "é");
  EXPECT_EQ(decode_text("\xff\xfe\0\0\xe9\0\0\0"s, "f"), "é");
  EXPECT_EQ(decode_text("\xef\xbb\xbfé", "f", "gbk"), "é");
}

TEST(Text, ThatIsNotUtf8IsReadInTheEncodingThatIsNamed) {
  EXPECT_EQ(decode_text("caf\xe9 \x80", "f", "windows-1252"), "café €");
  EXPECT_EQ(decode_text("\xea\xee\xf2", "f", "windows-1251"), "кот");
  EXPECT_EQ(decode_text("\xc3\xa8\xb9\xb7", "f", "gbk"), "猫狗");
  EXPECT_EQ(decode_text("a\0b\0"s, "f", "utf-16le"), "ab");
  EXPECT_EQ(decode_text("кот", "f", "windows-1251"), "кот");
}

TEST(Text, ThatNoEncodingExplainsIsRefusedByLine) {
  EXPECT_THAT([] { decode_text("cat\r\xea\xee\xf2", "f", ""); },
              refuses("f:2: this line is not UTF-8 text; save the file as UTF-8, or if all of it is"));
  EXPECT_THAT([] { decode_text("é é\n\xc0\xaf", "f"); }, refuses("f:2: this line is not UTF-8"))
      << "an overlong /";
  EXPECT_THAT([] { decode_text("caf\xe9\n\n\x81", "f", "windows-1252"); },
              refuses("f:3: this line is not windows-1252"));
  EXPECT_THAT([] { decode_text("caf\xe9", "f", "latin-0x"); }, refuses("no encoding 'latin-0x'"));
  EXPECT_THAT([] { decode_text("\xff\xfe\n\0\x3d\xd8"s, "f"); }, refuses("f:2:"))
      << "half of a surrogate pair";
}

TEST(Text, KeepsAFormFeedInItsWord) {
  EXPECT_THAT(split(" a\t \fb \f", " "), ::testing::ElementsAre("a", "\fb", "\f"));
}

}  // namespace
}  // namespace lockstep
