#include "checkpoint/folder.h"

#include <unistd.h>

#include <random>

#include "core/text.h"

namespace halfstep::checkpoint {
namespace {

constexpr std::string_view kPrefix = "halfstep-";
constexpr std::string_view kDraft = ".draft";
constexpr std::string_view kTensors = ".safetensors";

/// Whether a manifest names the save. A text search, so a damaged or newer one keeps its files.
bool uses(const std::string& manifest, SaveId id) {
  return manifest.find(id.text()) != std::string::npos;
}

/// The name of a manifest's draft while it is written.
std::string unfinished_draft(SaveId id) { return cat(kPrefix, id.text(), "-unfinished", kDraft); }

void try_to_tidy(const std::function<void()>& work) {
  try {
    work();
  } catch (const CheckpointError&) {  // NOLINT(bugprone-empty-catch): the next save tries again.
  }
}

}  // namespace

SaveId SaveId::random() {
  std::random_device source;
  return {u64{source()} << 32 | source()};
}

std::optional<SaveId> SaveId::of(std::string_view file) {
  if (!file.starts_with(kPrefix) || !(file.ends_with(kTensors) || file.ends_with(kDraft))) {
    return std::nullopt;
  }
  const auto number = from_hex(file.substr(kPrefix.size(), 16));
  return number ? std::optional(SaveId{*number}) : std::nullopt;
}

std::string SaveId::draft_of(const std::string& file) {
  return cat(file.substr(0, file.size() - kTensors.size()), kDraft);
}

std::string SaveId::text() const { return to_hex(number); }

std::string SaveId::file(int rank, int count_before) const {
  return cat(kPrefix, text(), "-", rank, count_before == 0 ? "" : cat(".", count_before), kTensors);
}

std::string SaveId::manifest_draft() const { return cat(kPrefix, text(), "-manifest", kDraft); }

Folder::Folder(const Volume& volume) : volume_(volume), lock_(volume.lock()) {
  const std::string old = manifest_in(volume).value_or("");
  const auto has = [&old](const char* text) { return old.find(text) != std::string::npos; };
  require<CheckpointError>(
      old.empty() || (has("\"halfstep\"") && has("\"format_version\"")), "'", volume.folder(),
      "' has a manifest.json that is not halfstep's. Save to ", "another folder.");
  stop_other_saves();
}

void Folder::stop_other_saves() {
  for (const std::string& name : volume_.names()) {
    const auto id = SaveId::of(name);
    if (!id) continue;
    others_.insert(*id);
    // A store may be copying that draft to the manifest at this moment.
    if (!volume_.is_mounted() && name == id->manifest_draft()) undecided_.insert(*id);
  }
  std::set<SaveId> stopped;
  for (const SaveId id : others_) {
    // In this order, since the one is renamed to the other.
    if (volume_.is_mounted()) volume_.remove(unfinished_draft(id));
    if (volume_.remove(id.manifest_draft())) stopped.insert(id);
  }
  if (stopped.empty()) return;
  // Files left by killed saves may be what fills the disk. Some mounts rename by a copy and a
  // removal, which may leave the draft of a save that took effect.
  const std::string current = manifest_in(volume_).value_or("");
  std::erase_if(stopped, [&](SaveId id) { return uses(current, id); });
  try_to_tidy([&] { remove_files_of(stopped); });
}

void Folder::remove_files_of(const std::set<SaveId>& saves) const {
  if (saves.empty()) return;
  for (const std::string& name : volume_.names()) {
    if (const auto id = SaveId::of(name); id && saves.contains(*id)) volume_.remove(name);
  }
}

void Folder::begin(SaveId id, const std::string& manifest) {
  own_ = id;
  const auto draft = volume_.create(id.manifest_draft(), unfinished_draft(id), manifest.size());
  draft->write(0, manifest.data(), manifest.size());
  draft->publish();
}

bool Folder::is_stopped() const { return !volume_.size(own_.value().manifest_draft()); }

void Folder::commit() {
  const std::string draft = own_.value().manifest_draft();
  volume_.sync();  // The files' names must be on disk before the manifest's.
  require<CheckpointError>(!is_stopped(), "Another save has begun in '", volume_.folder(),
                           "', and stopped this one. Give each run a folder of its own.");
  may_have_taken_effect_ = true;
  volume_.rename(draft, kManifestName);
  own_.reset();
  volume_.sync();
  for (const SaveId id : undecided_) others_.erase(id);
  try_to_tidy([this] { remove_files_of(others_); });
}

Folder::~Folder() {
  if (!own_) return;
  try_to_tidy([id = *own_, this] {
    // Over a network, a rename may report an error and yet have happened.
    const bool was_draft = volume_.remove(id.manifest_draft());
    if (!may_have_taken_effect_ || (was_draft && !uses(manifest_in(volume_).value_or(""), id))) {
      remove_files_of({id});
    }
  });
}

void Folder::remove() const {
  // The manifest goes first, so that a crash leaves no checkpoint that lacks files.
  volume_.remove(kManifestName);
  volume_.sync();
  remove_files_of(others_);
  if (volume_.is_mounted()) ::rmdir(volume_.folder().c_str());
}

}  // namespace halfstep::checkpoint
