#include "checkpoint/folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <random>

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

/// The text of the folder's manifest. Empty if there is none.
std::string manifest_in(const Path& folder) {
  std::error_code error;
  return exists(folder / kManifestName, error) || error ? read_manifest(folder) : "";
}

/// Whether a manifest names save `id`. A text search, so a damaged or newer one keeps its files.
bool uses(const std::string& manifest, u64 id) {
  return manifest.find(to_hex(id)) != std::string::npos;
}

std::vector<Path> files_of_saves(const Path& folder, const std::function<bool(u64)>& wanted) {
  std::vector<Path> files;
  for (const std::string& name : names_in(folder)) {
    if (const auto id = save_of(name); id && wanted(*id)) files.push_back(folder / name);
  }
  return files;
}

void try_to_tidy(const std::function<void()>& work) {
  try {
    work();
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
  const std::string old = manifest_in(path);
  const auto has = [&old](const char* text) { return old.find(text) != std::string::npos; };
  require<CheckpointError>(old.empty() || (has("\"halfstep\"") && has("\"format_version\"")), "'",
                           path.native(), "' has a manifest.json that is not halfstep's. Save to ",
                           "another folder.");
  // The caller, or a killed save, may have made the folder a moment ago.
  if (old.empty() && ::access((path / "..").c_str(), R_OK) == 0) sync_folder(path / "..");
  // Files left by killed saves may be what fills the disk.
  const auto stale = files_of_saves(path, [&](u64 id) { return !uses(old, id); });
  // A killed save's manifest rename may be unsynced, so a power cut could restore the old one.
  if (!stale.empty()) sync_folder(path);
  std::ranges::for_each(stale, try_remove);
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
  sync_folder(names_.folder);
  try_to_tidy([this] {
    const auto replaced = files_of_saves(names_.folder, [this](u64 id) { return id != names_.id; });
    std::ranges::for_each(replaced, try_remove);
  });
}

void Folder::remove() const {
  // The manifest goes first, so that a crash leaves no checkpoint that lacks files.
  remove_file(names_.folder / kManifestName);
  sync_folder(names_.folder);
  std::ranges::for_each(files_of_saves(names_.folder, [](u64) { return true; }), remove_file);
  ::rmdir(names_.folder.c_str());
}

void Folder::abandon() const {
  try_to_tidy([this] {
    // Over a network, a rename may report an error and yet have happened.
    if (uses(manifest_in(names_.folder), names_.id)) return;
    const auto own = files_of_saves(names_.folder, [this](u64 id) { return id == names_.id; });
    std::ranges::for_each(own, try_remove);
  });
}

}  // namespace halfstep::checkpoint
