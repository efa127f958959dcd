#include "format/file_type.hpp"

namespace stepkeep {

FileType type_of_file(std::string_view first_bytes) {
  using std::string_view_literals::operator""sv;
  // The upper half of the header's length, and the header's first character.
  if (first_bytes.size() >= file_signature_bytes && first_bytes.substr(4, 5) == "\0\0\0\0{"sv) {
    return FileType::safetensors;
  }
  if (first_bytes.starts_with("PK\3\4") || first_bytes.starts_with('\x80')) return FileType::pickle;
  return first_bytes.find('\0') == std::string_view::npos ? FileType::text : FileType::other;
}

}  // namespace stepkeep
