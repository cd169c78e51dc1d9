// Inspects and verifies a checkpoint without a model.
#include <halfstep/checkpoint.h>

#include <algorithm>

#include "checkpoint/archive.h"

namespace halfstep {

using checkpoint::Archive;
using checkpoint::Record;

CheckpointSummary inspect_checkpoint(const std::filesystem::path& folder) {
  const Archive archive(folder);
  const checkpoint::Manifest& manifest = archive.manifest();
  CheckpointSummary summary{manifest.format_version,
                            manifest.ranks,
                            manifest.rule(),
                            manifest.run,
                            manifest.groups,
                            {},
                            {}};
  for (const auto& file : manifest.files) summary.files.push_back({file.name, file.bytes});
  for (const Record& record : manifest.records) {
    TensorSummary tensor{
        record.name, record.kind,         record.rank, record.shape, std::string(record.type.name),
        {},          record.pieces.size()};
    for (const auto& slot : record.slots) {
      tensor.slots.push_back(slot.name);
      tensor.bytes += record.elements() * slot.type.size();
    }
    for (const auto& piece : record.pieces) tensor.step = std::max(tensor.step, piece.step);
    summary.tensors.push_back(std::move(tensor));
  }
  return summary;
}

void verify_checkpoint(const std::filesystem::path& folder, const Progress& progress) {
  Archive archive(folder);
  const checkpoint::Manifest& manifest = archive.manifest();
  archive.check_sizes();
  for (std::size_t file = 0; file < manifest.files.size(); ++file) archive.check_file(file);
  u64 total = 0;
  for (const Record& record : manifest.records) {
    archive.check_arrays(record);
    for (const auto& slot : record.slots) total += record.elements() * slot.type.size();
  }
  checkpoint::StagerPool stagers(0, nullptr);
  u64 done = 0;
  for (const Record& record : manifest.records) {
    for (const auto& slot : record.slots) {
      // Read as one tensor, which also reveals pieces that overlap.
      if (archive.fingerprint(record, slot, whole_part(record.shape), stagers) !=
          slot.fingerprint) {
        archive.blame(record, slot, stagers);
      }
      done += record.elements() * slot.type.size();
      if (progress) progress(done, total);
    }
  }
}

}  // namespace halfstep
