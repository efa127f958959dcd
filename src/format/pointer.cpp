#include "format/pointer.hpp"

#include "base/fail.hpp"
#include "format/json.hpp"

namespace stepkeep {
namespace {

bool is_json(const std::filesystem::path& file) {
  return lowercase(file.extension().native()) == ".json";
}

}  // namespace

std::string encode_pointer(const std::filesystem::path& file, std::string_view folder, Step step) {
  return is_json(file) ? dump_json_file({{"directory", folder}, {"step", step}})
                       : cat(folder, '\n');
}

std::filesystem::path parse_pointer(const std::filesystem::path& file, std::string_view text) {
  std::string folder(trim(without_byte_order_mark(text)));
  if (is_json(file)) {
    const auto document = parse_typed_json(text, file.native());
    folder = JsonReader(document, file.native())["directory"].string();
  }
  if (folder.empty() || printable(folder) != folder) {
    fail(ErrorCode::malformed, file, ": expected one line that names a checkpoint, found ",
         is_utf8(folder) ? quote(folder) : "bytes that are not UTF-8 text");
  }
  return file.parent_path() / folder;
}

}  // namespace stepkeep
