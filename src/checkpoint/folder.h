// Commits a save atomically. Each save's files have unique names, beside the previous checkpoint's.
// A save begins by writing its manifest as a draft, and takes effect when it renames that.
//
// No lock holds across hosts, and listings may be stale. So a save removes another's files only
// after it has removed that one's draft, which ends its chance to take effect.
#pragma once

#include <set>

#include "checkpoint/manifest.h"

namespace halfstep::checkpoint {

/// Names one save's files.
struct SaveId {
  u64 number = 0;

  static SaveId random();
  /// The save that a file belongs to. Empty for one that halfstep did not write.
  static std::optional<SaveId> of(std::string_view file);
  static std::string draft_of(const std::string& file);

  [[nodiscard]] std::string text() const;
  [[nodiscard]] std::string file(int rank, int count_before) const;
  [[nodiscard]] std::string manifest_draft() const;
  auto operator<=>(const SaveId&) const = default;
};

/// Rank 0's hold on a folder, for one save or removal.
class Folder {
 public:
  /// Makes the folder, and stops any other save to it. Throws if one of this host's is under way,
  /// or if the manifest is not halfstep's.
  explicit Folder(const Volume& volume);
  /// Removes the files of a save that has begun and can no longer take effect.
  ~Folder();
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;

  void begin(SaveId id, const std::string& manifest);
  /// Whether the draft is gone, so that this save cannot take effect.
  [[nodiscard]] bool is_stopped() const;
  /// Call once all files are written. Puts the manifest in place, and removes what it replaces.
  void commit();
  /// Removes the checkpoint, and the folder if nothing else is in it.
  void remove() const;

 private:
  void stop_other_saves();
  void remove_files_of(const std::set<SaveId>& saves) const;

  const Volume& volume_;
  std::shared_ptr<void> lock_;
  std::set<SaveId> others_;  // Their drafts are gone: they have taken effect by now, or never will.
  std::set<SaveId> undecided_;  // Those of them for which only the next save can be sure of that.
  std::optional<SaveId> own_;
  bool may_have_taken_effect_ = false;
};

}  // namespace halfstep::checkpoint
