#pragma once

#include "format/checksums.hpp"
#include "support/basics.hpp"

namespace stepkeep::test {

/// Gives a file of a checkpoint other contents, with a size and digests to match, so that only the
/// parsers stand between those contents and the live state.
inline void forge(const fs::path& checkpoint, const std::string& file, const std::string& text) {
  write_file(checkpoint / file, text);
  auto checksums = parse_checksums(read_file(checkpoint / "XXH128SUMS"), Hash::xxh128, "");
  checksums[file] = digest_text(Hash::xxh128, text);
  write_file(checkpoint / "XXH128SUMS", encode_checksums(checksums));
  if (file == "manifest.json") return;
  auto manifest = parse_json(read_file(checkpoint / "manifest.json"), "");
  manifest.at("files").as_object()[file] = text.size();
  forge(checkpoint, "manifest.json", dump_json(manifest));
}

}  // namespace stepkeep::test
