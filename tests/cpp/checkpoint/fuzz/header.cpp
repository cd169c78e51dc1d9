// Whatever parse_header accepts must describe aligned arrays that fill the file, each byte once.
#include <halfstep/error.h>

#include <algorithm>
#include <cstring>

#include "checkpoint/safetensors.h"
#include "must.h"

namespace halfstep::checkpoint {
namespace {

/// Returns the message of a refusal.
std::string check(std::string_view bytes, u64 file_bytes) {
  Header header;
  try {
    header = parse_header(bytes, file_bytes, "file");
    for (const auto& [key, text] : header.metadata) {
      if (header.arrays.contains(key)) fingerprint_in(header, key, "file");
    }
  } catch (const CheckpointError& error) {
    return error.what();
  }
  u64 end = 0;
  std::memcpy(&end, bytes.data(), sizeof end);
  const u64 start = end += sizeof end;
  std::vector<std::pair<u64, u64>> extents;
  for (const auto& [key, array] : header.arrays) {
    must((start + array.offset) % array.type.size() == 0);
    extents.emplace_back(start + array.offset, array.bytes());
  }
  std::ranges::sort(extents);
  for (const auto& [offset, size] : extents) {
    must(offset == end && !__builtin_add_overflow(end, size, &end));
  }
  must(end == file_bytes);
  return {};
}

}  // namespace
}  // namespace halfstep::checkpoint

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  using halfstep::checkpoint::check;
  check({data, size}, size);
  // Few edits keep the two lengths right, so mend them: the header's, and then the file's.
  std::string bytes(data, size);
  bytes.resize((size / 8 + 1) * 8, ' ');
  const std::uint64_t length = bytes.size() - sizeof length;
  std::memcpy(bytes.data(), &length, sizeof length);
  const std::string refusal = check(bytes, bytes.size());
  const std::string_view clue = "its header describes ";
  if (const auto at = refusal.find(clue); at != std::string::npos) {
    check(bytes, std::strtoull(&refusal[at + clue.size()], nullptr, 10));
  }
  return 0;
}
