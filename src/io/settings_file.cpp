#include "format/json.hpp"
#include "io/disk.hpp"
#include "stepkeep/settings.hpp"

namespace stepkeep {

Json read_settings(const std::filesystem::path& file) {
  Json object;
  try {
    object = parse_typed_json(Disk().read_text(file, limits::typed_bytes), file.native());
  } catch (const Error& error) {
    throw Error(ErrorCode::invalid_setting, error.what(), error.cause());
  }
  with_context(file.native(), ErrorCode::invalid_setting, [&] { Settings().merge(object); });
  return object;
}

void Settings::read(const std::filesystem::path& file) { merge(read_settings(file)); }

}  // namespace stepkeep
