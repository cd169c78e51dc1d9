// Whatever parse_manifest accepts must print, read back, and be safe to walk as a load does.
#include "checkpoint/manifest.h"

#include "walk.h"

namespace halfstep::checkpoint {
namespace {

void check(const Manifest& manifest) {
  for (const StoredFile& file : manifest.files) {
    must(Path(file.name).filename() == file.name);
    for (const Piece& piece : file.pieces) {
      must(piece.record < manifest.records.size() && piece.group < manifest.groups.size());
      walk(piece.part);
    }
  }
  for (const Record& record : manifest.records) {
    must(!record.slots.empty() || record.pieces == 0);
    walk(whole_part(record.shape));
  }
  must(summary_of(manifest).tensors.size() == manifest.records.size());
  // It throws unless its text reads back.
  if (manifest.format_version == kFormatVersion) print_manifest(manifest);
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
