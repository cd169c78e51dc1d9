// Whatever parse_header accepts must describe aligned arrays that fill the file, each byte once.
// Any pieces that are found in it must lie in the file, and be safe to walk.
#include <halfstep/error.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <iterator>

#include "checkpoint/pieces.h"
#include "walk.h"

namespace halfstep::checkpoint {
namespace {

Manifest seed_manifest(const char* name) {
  std::ifstream file(Path(__FILE__).parent_path() / "seeds" / "manifest" / name);
  return parse_manifest(std::string(std::istreambuf_iterator<char>(file), {}), name);
}

void check_pieces(const Header& header, u64 start, u64 file_bytes) {
  static const std::array manifests{seed_manifest("version_2.json"), seed_manifest("split.json")};
  const std::string fingerprints(sizeof(u64) * header.arrays.size(), '\0');
  for (const Manifest& manifest : manifests) {
    std::vector<Piece> pieces;
    try {
      pieces = PieceReader(manifest).parse(0, header, start, fingerprints, "file");
    } catch (const CheckpointError&) {
      continue;
    }
    for (const Piece& piece : pieces) {
      const Record& record = manifest.records.at(piece.record);
      must(piece.arrays.size() == record.slots.size() && piece.group < manifest.groups.size());
      for (std::size_t s = 0; s < record.slots.size(); ++s) {
        const u64 size = (record.first_rank ? piece.type : record.slots[s].type).size();
        must(piece.arrays[s].offset + piece.part.elements() * size <= file_bytes);
      }
      walk(piece.part);
    }
  }
}

/// Returns the message of a refusal.
std::string check(std::string_view bytes, u64 file_bytes) {
  Header header;
  try {
    header = parse_header(bytes, file_bytes, "file");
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
  check_pieces(header, start, file_bytes);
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
