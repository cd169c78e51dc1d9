#include "checkpoint/folder.h"

#include <fcntl.h>
#include <sys/file.h>

#include <algorithm>
#include <random>
#include <set>

#include "checkpoint/safetensors.h"
#include "comm/wire.h"

namespace halfstep::checkpoint {
namespace {

constexpr std::string_view kPrefix = "halfstep-";

/// The save that a file belongs to. Empty for one that halfstep did not write.
std::optional<u64> save_of(std::string_view name) {
  if (!name.starts_with(kPrefix) || !(name.ends_with(".safetensors") || name.ends_with(".draft"))) {
    return std::nullopt;
  }
  return from_hex(name.substr(kPrefix.size(), 16));
}

void remove_saves(const Path& folder, const std::function<bool(u64)>& goes) {
  try {
    for (const std::string& name : names_in(folder)) {
      if (const auto id = save_of(name); id && goes(*id)) try_remove(folder / name);
    }
  } catch (const CheckpointError&) {  // NOLINT(bugprone-empty-catch): the next save tries again.
  }
}

}  // namespace

Path SaveNames::file(int rank) const {
  return folder / cat(kPrefix, to_hex(id), "-", rank, ".safetensors");
}

Path SaveNames::draft(int rank) const { return file(rank).replace_extension(".draft"); }

Folder::Folder(const Path& path) {
  std::random_device source;
  names_ = {path, u64{source()} << 32 | source()};
  make_folder(path);
  lock_ = std::make_unique<Descriptor>(path, O_RDONLY | O_DIRECTORY);
  // Where the file system has no locks, saves must keep out of each other's way themselves.
  require<CheckpointError>(::flock(lock_->number(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK,
                           "Another save is writing to '", path.native(), "'.");
  std::error_code error;
  const bool is_new = !exists(path / kManifestName, error) && !error;
  const std::string old = is_new ? "" : read_manifest(path);
  require<CheckpointError>(old.empty() || old.find("halfstep") != std::string::npos, "'",
                           path.native(), "' has a manifest.json that is not halfstep's. Save to ",
                           "another folder.");
  // What killed saves left may be what fills the disk.
  remove_saves(path, [&](u64 id) { return old.find(to_hex(id)) == std::string::npos; });
}

Folder::~Folder() {
  // A forked child, such as a data loader's, may still have the folder open.
  ::flock(lock_->number(), LOCK_UN);
}

bool Folder::has_all_files(int ranks) const {
  const auto is_ours = [this](const std::string& name) {
    return save_of(name) == names_.id && name.ends_with(".safetensors");
  };
  return std::ranges::count_if(names_in(names_.folder), is_ours) == ranks;
}

void Folder::commit(Manifest manifest) {
  require<CheckpointError>(has_all_files(manifest.ranks), "Rank 0 does not find all ranks' files ",
                           "in '", names_.folder.native(), "'. All ranks must save to one folder, ",
                           "on a file system that they share.");
  std::vector<Header> headers;
  for (int rank = 0; rank < manifest.ranks; ++rank) {
    const Descriptor file = open_to_read(names_.file(rank));
    const std::string header = read_header(file);
    manifest.files.push_back({file.path().filename(), file.size(), hash_of(header)});
    headers.push_back({{}, parse_header(header, file.size(), file.path()).metadata});
  }
  for (Record& record : manifest.records) {
    for (Slot& slot : record.slots) {
      for (const StoredPiece& piece : record.pieces) {
        slot.fingerprint +=
            fingerprint_in(headers[piece.file], key_of(record.name, slot.name, piece.id),
                           manifest.files[piece.file].name);
      }
    }
  }
  const std::string text = print_manifest(manifest);
  NewFile file(names_.folder / kManifestName,
               names_.folder / cat(kPrefix, to_hex(names_.id), "-manifest.draft"), text.size());
  file.write(0, text.data(), text.size());
  sync_folder(names_.folder);  // The files' names must be on disk before the manifest's.
  file.publish();
  committed_ = true;
  sync_folder(names_.folder);
  remove_saves(names_.folder, [this](u64 id) { return id != names_.id; });
}

void Folder::abandon() const {
  if (!committed_) remove_saves(names_.folder, [this](u64 id) { return id == names_.id; });
}

}  // namespace halfstep::checkpoint
