// The system's file calls, checked. All throw CheckpointError, naming the file and the cause.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "core/portable.h"

namespace halfstep::checkpoint {

using Path = std::filesystem::path;

class Descriptor {
 public:
  Descriptor(Path path, int flags, unsigned mode = 0666);
  ~Descriptor();
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;

  /// The size of a regular file. Throws for any other kind of file.
  [[nodiscard]] u64 size() const;
  [[nodiscard]] std::string read(u64 offset, std::size_t bytes) const;
  void write(u64 offset, const void* data, std::size_t bytes) const;
  /// Allocates the space, so that a full disk shows at once. Not every file system can.
  void reserve(u64 bytes) const;
  [[nodiscard]] int number() const { return number_; }
  [[nodiscard]] const Path& path() const { return path_; }

 private:
  Path path_;
  int number_;
};

Descriptor open_to_read(const Path& path);

/// A file under way. It is given up unless it is published.
class Output {
 public:
  virtual ~Output() = default;

  virtual void write(u64 offset, const void* data, std::size_t bytes) const = 0;
  virtual void publish() = 0;
};

/// A file that gets its name only when it is complete and on disk. Until then it is a draft, which
/// the destructor removes.
class NewFile final : public Output {
 public:
  NewFile(Path path, Path draft, u64 bytes);
  ~NewFile() override;
  NewFile(const NewFile&) = delete;
  NewFile& operator=(const NewFile&) = delete;

  /// Thread-safe.
  void write(u64 offset, const void* data, std::size_t bytes) const override;
  /// Renames the draft. The name survives a power cut once the folder is synced.
  void publish() override;

 private:
  Path path_;
  Descriptor draft_;
  bool published_ = false;
};

/// A file with no name in the folder for temporary files, which goes when it is closed.
class TemporaryFile {
 public:
  /// Reserves the space.
  explicit TemporaryFile(u64 bytes);

  void write(u64 offset, std::string_view bytes) const {
    file_.write(offset, bytes.data(), bytes.size());
  }
  [[nodiscard]] const Descriptor& descriptor() const { return file_; }

 private:
  Descriptor file_;
};

class MappedFile {
 public:
  explicit MappedFile(const Descriptor& file);
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  [[nodiscard]] const char* data() const { return data_; }
  /// Reads these bytes in, so that a bad disk gives an error here and no signal later.
  void fetch(const char* begin, const char* end) const;
  /// Releases these pages: they stay readable, but no longer count as this process's memory.
  void drop(const char* begin, const char* end) const;

 private:
  Path path_;
  char* data_ = nullptr;
  std::size_t bytes_;
};

/// Whether writing `path` would replace a file that has contents. Throws ArgumentError if it would
/// replace a link, a pipe or a device.
bool would_replace_data(const Path& path);

/// Creates the folder and its parents, durably.
void make_folder(const Path& folder);
void sync_folder(const Path& folder);
std::vector<std::string> names_in(const Path& folder);
/// Empty if there is no such file. Throws if it is no plain file.
std::optional<u64> size_of_file(const Path& file);
void rename_file(const Path& from, const Path& to);
/// Returns whether the file was there.
bool remove_file(const Path& file);
/// Failure is no error: the next save tries again.
void try_remove(const Path& file);

}  // namespace halfstep::checkpoint
