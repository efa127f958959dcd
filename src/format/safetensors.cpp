#include "format/safetensors.hpp"

#include <algorithm>
#include <bit>
#include <boost/json/value_from.hpp>
#include <cstring>

#include "base/fail.hpp"
#include "format/dtype.hpp"
#include "format/json.hpp"
#include "format/limits.hpp"
#include "format/names.hpp"

namespace stepkeep::safetensors {
namespace {

static_assert(std::endian::native == std::endian::little, "tensor bytes are stored as they are");

constexpr std::string_view metadata_key = "__metadata__";
constexpr std::string_view format_key = "format";
constexpr std::string_view slices_key = "stepkeep.slices";
constexpr std::size_t data_alignment = 64;

/// Writes a tensor's member of the header as text, as a tree of them would cost many allocations.
void append_entry(std::string& text, const Tensor& tensor, std::uint64_t begin) {
  text += ',';
  append_json_string(text, tensor.name);
  text.append(R"(:{"dtype":")").append(to_string(tensor.dtype)).append(R"(","shape":[)");
  for (const auto& size : tensor.shape) {
    const bool is_last = &size == &tensor.shape.back();
    // The format counts 4-bit values where torch counts their pairs.
    append(text, is_last && tensor.dtype == DType::f4_x2 ? 2 * size : size);
    if (!is_last) text += ',';
  }
  append(text.append(R"(],"data_offsets":[)"), begin);
  append(text += ',', begin + tensor.bytes());
  text += "]}";
}

/// Parses a header or an index, unless a quick count shows that it lists too many tensors.
Json parse_listing(std::string_view json, std::string_view source) {
  if (json.size() > limits::tensors_per_item &&
      largest_container(json, metadata_key) > limits::tensors_per_item) {
    fail(ErrorCode::malformed, source, ": more than ", limits::tensors_per_item, " tensors, ",
         "which is the limit for one item");
  }
  return parse_json_at_once(json, source);
}

Shape parse_shape(const JsonReader& dimensions) {
  Shape shape;
  for (const auto& size : dimensions.elements(limits::dimensions)) shape.push_back(size.count());
  return shape;
}

Slot parse_slot(std::string_view name, const JsonReader& entry) {
  const auto dtype = parse_dtype(entry["dtype"].string());
  if (!dtype) entry["dtype"].refuse("a dtype that torch has");
  const auto dimensions = entry["shape"];
  auto shape = parse_shape(dimensions);
  if (dtype == DType::f4_x2) {
    if (shape.empty() || shape.back() % 2 != 0) dimensions.refuse("an even last dimension");
    shape.back() /= 2;
  }
  const auto bytes = checked_bytes(*dtype, shape);
  if (!bytes) dimensions.refuse("a size that fits 63 bits");

  const auto offsets = entry["data_offsets"].elements(2);
  if (offsets.size() != 2 || !std::cmp_equal(offsets[1].count() - offsets[0].count(), *bytes)) {
    entry["data_offsets"].refuse(cat("two offsets ", *bytes, " bytes apart"));
  }
  return {.tensor = {.name = std::string(name), .dtype = *dtype, .shape = std::move(shape)},
          .offset = static_cast<std::uint64_t>(offsets[0].count())};
}

/// Ties are metadata entries from a name to a tensor's name, as stock `save_model` writes them.
Ties parse_ties(const JsonReader& header) {
  Ties ties;
  const auto metadata = header[metadata_key];
  if (metadata.is_null()) return ties;
  for (const auto& entry : metadata.object()) {
    const auto stored = metadata[entry.key()].string();
    if (can_be_tied(entry.key()) && stored != metadata_key && header.object().contains(stored) &&
        !header.object().contains(entry.key())) {
      ties.emplace(entry.key(), stored);
    }
  }
  return ties;
}

/// Metadata holds only strings, so this one entry is JSON in a string.
void parse_slices(const JsonReader& metadata, std::vector<Slot>& slots, std::string_view source) {
  if (metadata.is_null() || metadata[slices_key].is_null()) return;
  const auto document = parse_json(metadata[slices_key].string(), source);
  const JsonReader slices(document, source, std::string(slices_key));
  for (auto& [tensor, offset] : slots) {
    const auto slice = slices[tensor.name];
    if (slice.is_null()) continue;
    tensor.slice = {.whole = parse_shape(slice["whole"]), .offset = parse_shape(slice["offset"])};
    if (!fits_its_whole(tensor)) slice.refuse("a block inside its whole");
  }
}

}  // namespace

void require_storable(const Tensor& tensor) {
  const auto refuse = [&](std::string_view cause) {
    fail(ErrorCode::unsupported, "cannot store the tensor ", quote(tensor.name), ": ", cause);
  };
  if (tensor.name.empty() || tensor.name == metadata_key || !is_utf8(tensor.name)) {
    refuse("its name must be UTF-8, not empty and not __metadata__");
  }
  if (!checked_bytes(tensor.dtype, tensor.shape)) {
    refuse(cat("its shape ", format_shape(tensor.shape), " is negative or too large"));
  }
  if (tensor.dtype == DType::f4_x2 && tensor.shape.empty()) refuse("a 4-bit pair is no scalar");
  if (!tensor.slice || fits_its_whole(tensor)) return;
  refuse(cat("a slice of shape ", format_shape(tensor.shape), " at ",
             format_shape(tensor.slice->offset), " does not lie inside ",
             format_shape(tensor.slice->whole)));
}

bool can_be_tied(std::string_view name) { return name != format_key && name != slices_key; }

std::string encode_header(std::span<const Tensor> tensors, const Ties& ties) {
  boost::json::object metadata{{format_key, "pt"}};
  for (const auto& [name, stored] : ties) metadata.emplace(name, stored);
  boost::json::object slices;
  for (const auto& tensor : tensors) {
    if (!tensor.slice) continue;
    slices[tensor.name] = {{"whole", boost::json::value_from(tensor.slice->whole)},
                           {"offset", boost::json::value_from(tensor.slice->offset)}};
  }
  if (!slices.empty()) metadata.emplace(slices_key, dump_json(std::move(slices)));
  auto text = cat(std::string(length_bytes, '\0'), "{\"", metadata_key,
                  "\":", dump_json(std::move(metadata)));
  std::uint64_t offset = 0;
  for (const auto& tensor : tensors) {
    append_entry(text, tensor, offset);
    offset += tensor.bytes();
  }
  text += '}';
  text.append((data_alignment - text.size() % data_alignment) % data_alignment, ' ');
  const std::uint64_t length = text.size() - length_bytes;
  if (length > limits::text_bytes) fail(ErrorCode::unsupported, "too many tensors for one file");
  std::memcpy(text.data(), &length, length_bytes);
  return text;
}

std::size_t parse_header_length(std::string_view first_bytes, std::uint64_t file_bytes,
                                std::string_view source) {
  if (first_bytes.size() < length_bytes) {
    fail(ErrorCode::malformed, source, " is too short to be a safetensors file");
  }
  std::uint64_t length = 0;
  std::memcpy(&length, first_bytes.data(), length_bytes);
  if (length > limits::text_bytes || length + length_bytes > file_bytes) {
    fail(ErrorCode::malformed, source, " is not a safetensors file, or is cut short: it has ",
         file_bytes, " bytes and announces a header of ", length, " (the limit is ",
         limits::text_bytes, ")");
  }
  return length;
}

Header parse_header(std::string_view json, std::uint64_t data_bytes, std::string_view source) {
  const auto document = parse_listing(json, source);
  const JsonReader reader(document, source);
  Header header{.slots = {}, .ties = parse_ties(reader)};
  header.slots.reserve(reader.object().size());
  for (const auto& entry : reader.object()) {
    if (entry.key() == metadata_key) continue;
    header.slots.push_back(parse_slot(entry.key(), JsonReader(entry, source)));
  }
  parse_slices(reader[metadata_key], header.slots, source);
  const auto place = [](const Slot& slot) { return std::pair(slot.offset, slot.tensor.bytes()); };
  if (!std::ranges::is_sorted(header.slots, {}, place))
    std::ranges::stable_sort(header.slots, {}, place);
  std::uint64_t end = 0;
  for (const auto& [tensor, offset] : header.slots) {
    if (offset != end) {
      fail(ErrorCode::malformed, source, ": the tensor ", quote(tensor.name), " starts at byte ",
           offset, ", which ", offset < end ? "overlaps the one before" : "leaves a hole");
    }
    end += tensor.bytes();
  }
  if (end != data_bytes) {
    fail(ErrorCode::malformed, source, ": its header describes ", end,
         " bytes of tensors, but it holds ", data_bytes);
  }
  return header;
}

std::string encode_index(const WeightMap& weight_map, std::uint64_t total_bytes) {
  boost::json::object files;
  for (const auto& [tensor, file] : weight_map) files.emplace(tensor, file);
  return dump_json_file({{"metadata", boost::json::object{{"total_size", total_bytes}}},
                         {"weight_map", std::move(files)}});
}

WeightMap parse_index(std::string_view json, std::string_view source) {
  const auto document = parse_listing(json, source);
  const auto files = JsonReader(document, source)["weight_map"];
  WeightMap weight_map;
  for (const auto& entry : files.object()) {
    const auto file = files[entry.key()];
    if (!names::is_inner_path(file.string())) file.refuse("a file inside the index's folder");
    weight_map.emplace(entry.key(), file.string());
  }
  return weight_map;
}

}  // namespace stepkeep::safetensors
