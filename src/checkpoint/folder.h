// Commits a save atomically. Each save's files have unique names, beside the previous checkpoint's.
// Renaming the manifest is the single step that switches from old to new.
#pragma once

#include <memory>

#include "checkpoint/manifest.h"

namespace halfstep::checkpoint {

/// The names of one save's files.
struct SaveNames {
  Path folder;
  u64 id = 0;

  [[nodiscard]] Path file(int rank) const;
  [[nodiscard]] Path draft(int rank) const;
};

/// Rank 0's lock on a folder, for one save or removal.
class Folder {
 public:
  /// Makes the folder. Throws if another save is writing to it, or its manifest is not halfstep's.
  explicit Folder(const Path& path);
  ~Folder();
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;

  [[nodiscard]] const SaveNames& names() const { return names_; }
  [[nodiscard]] bool has_all_files(int ranks) const;
  /// Completes the manifest from the ranks' files, puts it in place, and removes what it replaces.
  void commit(Manifest manifest);
  /// Removes this save's files, unless it has taken effect.
  void abandon() const;
  /// Removes the checkpoint, and the folder if nothing else is in it.
  void remove() const;

 private:
  SaveNames names_;
  std::unique_ptr<Descriptor> lock_;
};

}  // namespace halfstep::checkpoint
