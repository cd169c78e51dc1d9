// Inspects and verifies a checkpoint without a model.
#include <halfstep/checkpoint.h>

#include "checkpoint/archive.h"
#include "comm/collectives.h"

namespace halfstep {

CheckpointSummary inspect_checkpoint(const std::filesystem::path& folder) {
  using namespace checkpoint;
  const auto volume = Volume::at(folder);
  return summary_of(parse_manifest(read_manifest(*volume), volume->path(kManifestName)));
}

void verify_checkpoint(const std::filesystem::path& folder, const Progress& progress) {
  using namespace checkpoint;
  const auto volume = Volume::at(folder);
  Alone alone;
  const Catalog catalog(alone, *volume);
  const Manifest& manifest = catalog.manifest();
  const auto tensors = summary_of(manifest).tensors;
  u64 total = 0;
  for (const TensorSummary& tensor : tensors) total += tensor.bytes;
  Archive archive(*volume, manifest);
  StagerPool stagers(0, nullptr);
  u64 done = 0;
  for (std::size_t record = 0; record < tensors.size(); ++record) {
    for (const StoredTensor& tensor : catalog.whole(record)) {
      for (std::size_t slot = 0; slot < tensor.record.slots.size(); ++slot) {
        // Read as one tensor, which also reveals pieces that overlap.
        const Part all = whole_part(tensor.record.shape);
        if (archive.fingerprint(tensor, slot, all, stagers) != tensor.fingerprints[slot]) {
          archive.blame(tensor, slot, stagers);
        }
      }
    }
    done += tensors[record].bytes;
    if (progress) progress(done, total);
  }
}

}  // namespace halfstep
