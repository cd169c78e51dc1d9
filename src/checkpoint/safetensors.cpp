#include "checkpoint/safetensors.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <tuple>

#include "checkpoint/fields.h"

namespace halfstep::checkpoint {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian.");

constexpr const char* kMetadata = "__metadata__";
constexpr std::size_t kLengthBytes = sizeof(u64);

u64 length_in(std::string_view bytes, u64 file_bytes, const std::string& file) {
  require<CheckpointError>(bytes.size() >= kLengthBytes && file_bytes >= kLengthBytes, "'", file,
                           "' is cut short.");
  u64 length = 0;
  std::memcpy(&length, bytes.data(), kLengthBytes);
  require<CheckpointError>(length <= kMostHeaderBytes && length <= file_bytes - kLengthBytes, "'",
                           file, "' has ", file_bytes, " bytes and gives its header ", length,
                           ". A header must fit the file, and has at most ", kMostHeaderBytes, ".");
  return length;
}

Array array_of(const Field& field, u64 start) {
  Array array{type_of(field["dtype"]), shape_of(field["shape"])};
  const auto [begin, end] = field["data_offsets"].pair();
  array.offset = begin.count();
  field["data_offsets"].expect(array.offset + array.bytes() == static_cast<u64>(end.count()),
                               "as far apart as the shape and dtype say");
  field.expect((start + array.offset) % array.type.size() == 0, "aligned to its elements");
  return array;
}

}  // namespace

bool is_within_limits(const std::vector<i64>& shape) {
  i64 room = kMostElements;
  for (const i64 size : shape) {
    if (size < 0 || size > room) return false;
    room /= std::max<i64>(size, 1);
  }
  return shape.size() <= kMostDims;
}

u64 Header::lay_out() {
  u64 end = 0;
  for (const std::size_t size : {8, 4, 2, 1}) {
    for (auto& [key, array] : arrays) {
      if (array.type.size() != size) continue;
      array.offset = end;
      end += array.bytes();
    }
  }
  return end;
}

std::string Header::print() const {
  require(!arrays.contains(kMetadata), "A tensor cannot be named ", kMetadata, ".");
  Json all{{kMetadata, metadata}};
  for (const auto& [key, array] : arrays) {
    all[key] = {{"dtype", array.type.name},
                {"shape", array.shape},
                {"data_offsets", {array.offset, array.offset + array.bytes()}}};
  }
  std::string bytes = std::string(kLengthBytes, '\0') + print_json(all);
  constexpr i64 kPage = 4096;
  bytes.resize(divide_up(std::ssize(bytes), kPage) * kPage, ' ');
  const u64 length = bytes.size() - kLengthBytes;
  require(length <= kMostHeaderBytes, "The names of this rank's tensors take ", length,
          " bytes, and a safetensors header has at most ", kMostHeaderBytes, ".");
  std::memcpy(bytes.data(), &length, kLengthBytes);
  return bytes;
}

std::string read_header(const Volume& volume, const std::string& name, u64 file_bytes) {
  // Most headers need only one request.
  constexpr u64 kFirstBytes = 4096;
  std::string bytes = volume.read_range(name, {0, std::min(file_bytes, kFirstBytes)});
  const u64 end = kLengthBytes + length_in(bytes, file_bytes, volume.path(name));
  if (end > bytes.size()) bytes += volume.read_range(name, {bytes.size(), end - bytes.size()});
  bytes.resize(end);
  return bytes;
}

Header parse_header(std::string_view bytes, u64 file_bytes, const std::string& file) {
  const u64 length = length_in(bytes, std::min<u64>(file_bytes, bytes.size()), file);
  const u64 start = kLengthBytes + length;
  const Json json = parse_json(bytes.substr(kLengthBytes, length), file);
  const Field top(json, file);
  Header header;
  if (top.has(kMetadata)) {
    const Field metadata = top[kMetadata];
    metadata.expect(metadata.json().is_object(), "an object");
    for (const auto& item : metadata.json().items()) {
      header.metadata[item.key()] = metadata[item.key()].text();
    }
  }
  std::vector<std::tuple<u64, u64, std::string>> extents;
  for (const auto& item : json.items()) {
    if (item.key() == kMetadata) continue;
    const Array array = array_of(top[item.key()], start);
    extents.emplace_back(array.offset, array.bytes(), item.key());
    header.arrays.emplace(item.key(), array);
  }
  std::ranges::sort(extents);
  u64 end = 0;
  for (const auto& [offset, size, key] : extents) {
    if (offset != end) top[key].fail(offset < end ? "overlaps another tensor" : "follows a gap");
    end += size;
  }
  require<CheckpointError>(start + end == file_bytes, "'", file, "' has ", file_bytes,
                           " bytes, but its header describes ", start + end, ".");
  return header;
}

}  // namespace halfstep::checkpoint
