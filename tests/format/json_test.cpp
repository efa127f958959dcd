#include <bit>

#include "support/core_test.hpp"

namespace stepkeep::test {
namespace {

TEST(JsonText, EveryDoubleComesBackWithItsBits) {
  std::mt19937_64 random(5);
  std::vector<double> values{0.0, -0.0, 1.0,      5e-324,   1.7976931348623157e308,
                             0.1, 1e22, HUGE_VAL, -HUGE_VAL};
  while (values.size() < 20000) values.push_back(std::bit_cast<double>(random()));
  for (const double value : values) {
    const auto back = parse_json(dump_json(value), "test").as_double();
    ASSERT_TRUE(std::isnan(value)
                    ? std::isnan(back)
                    : std::bit_cast<std::uint64_t>(back) == std::bit_cast<std::uint64_t>(value))
        << dump_json(value);
  }
}

TEST(JsonText, ControlCharactersAreEscapedAndComeBack) {
  const Json text("é\"\\\n\x1b\x7f\xc2\x9b");
  EXPECT_EQ(dump_json(text), R"("é\"\\\u000a\u001b\u007f\u009b")");
  EXPECT_EQ(parse_json(dump_json(text), "test"), text);
}

TEST(JsonText, WritingAndReadingShareOneDepthLimit) {
  const auto nested = [](std::size_t depth) {
    return std::string(depth, '[') + std::string(depth, ']');
  };
  const auto deepest = parse_json(nested(128), "test");
  EXPECT_EQ(dump_json(deepest), nested(128));
  EXPECT_ERROR(parse_json(nested(129), "file"), malformed, "file", "128");
  EXPECT_ERROR(dump_json(boost::json::array(1, deepest)), unsupported, "128");
}

TEST(JsonText, StoredFilesAreStrict) {
  for (const auto* text : {"", "{} {}", "[1,]", "// c\n1", "NaN", "\"\xff\"", R"({"a":1,"a":1})"}) {
    EXPECT_ERROR(parse_json(text, "file"), malformed, "file");
  }
}

}  // namespace
}  // namespace stepkeep::test
