// Whatever parse_manifest accepts must print, read back, and be safe to walk as a load does.
#include "checkpoint/manifest.h"

#include <algorithm>

#include "must.h"

namespace halfstep::checkpoint {
namespace {

constexpr i64 kStretch = 64;

void strided(const Record& record, const Part& part) {
  must(decode_part(encode(part)) == part);
  must(shortest_run(part) >= 1);
  const i64 size = part.elements();
  const i64 length = std::min(size, kStretch);
  for (const i64 first : {i64{0}, (size - length) / 2, size - length}) {
    i64 done = 0;
    Range last;
    for_each_run(flat_range_of(part, {first, first + length}), [&](i64 local, i64 global,
                                                                   i64 count) {
      must(local == done && count > 0 && global >= last.end && global + count <= record.elements());
      done += count;
      last = {global, global + count};
    });
    must(done == length);
    if (length == 0) continue;
    // A search for the last of those elements finds it, in its place.
    int found = 0;
    for_each_run(part, {last.end - 1, last.end}, [&](i64 local, i64 global, i64 count) {
      must(local + count <= size && local + last.end - global == first + length);
      ++found;
    });
    must(found == 1);
  }
}

void check(const Manifest& manifest) {
  for (const StoredFile& file : manifest.files) must(Path(file.name).filename() == file.name);
  for (const Record& record : manifest.records) {
    i64 elements = 0;
    for (const StoredPiece& piece : record.pieces) {
      must(piece.file < manifest.files.size() && piece.group < manifest.groups.size());
      elements += piece.part.elements();
      strided(record, piece.part);
    }
    must(elements == record.elements() && !record.slots.empty());
    strided(record, whole_part(record.shape));
  }
  print_manifest(manifest);  // It throws unless its text reads back.
}

}  // namespace
}  // namespace halfstep::checkpoint

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  using namespace halfstep::checkpoint;
  Manifest manifest;
  try {
    manifest = parse_manifest({data, size}, kManifestName);
  } catch (const halfstep::CheckpointError&) {
    return 0;
  }
  check(manifest);
  return 0;
}
