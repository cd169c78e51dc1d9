// One folder of files, on a mounted file system or in a Store. All calls throw CheckpointError,
// naming the file and the cause.
#pragma once

#include <halfstep/store.h>

#include "checkpoint/files.h"

namespace halfstep::checkpoint {

class Volume {
 public:
  /// `store` is null for a mounted file system.
  static std::shared_ptr<const Volume> at(const Path& folder, std::shared_ptr<Store> store = {});
  virtual ~Volume() = default;

  [[nodiscard]] const std::string& folder() const { return folder_; }
  [[nodiscard]] std::string path(std::string_view name) const;
  /// Whether the files can be mapped and written in any order, and a rename is one step.
  [[nodiscard]] virtual bool is_mounted() const = 0;

  /// Empty if there is no such file.
  [[nodiscard]] virtual std::optional<u64> size(const std::string& name) const = 0;
  /// Empty if there is no such folder.
  [[nodiscard]] virtual std::vector<std::string> names() const = 0;
  /// How many of the files, from the first on, are there with their sizes.
  [[nodiscard]] virtual std::size_t count_present(std::span<const StoreEntry> files) const = 0;
  [[nodiscard]] virtual std::vector<std::string> read(const std::string& name,
                                                      std::span<const ByteRange> ranges) const = 0;
  [[nodiscard]] std::string read_range(const std::string& name, ByteRange range) const {
    return std::move(read(name, {&range, 1})[0]);
  }

  /// Makes the folder, and keeps this host's other saves out for as long as the result lives.
  [[nodiscard]] virtual std::shared_ptr<void> lock() const = 0;
  /// The file has its name and its size only once it is whole. It may be `draft` until then.
  [[nodiscard]] virtual std::unique_ptr<Output> create(const std::string& name,
                                                       const std::string& draft,
                                                       u64 bytes) const = 0;
  virtual void rename(const std::string& from, const std::string& to) const = 0;
  /// Returns true only if the file was there, and nobody else has renamed or removed it.
  virtual bool remove(const std::string& name) const = 0;  // NOLINT(modernize-use-nodiscard)
  /// Makes all changes of names so far survive a power cut.
  virtual void sync() const = 0;

 protected:
  explicit Volume(std::string folder) : folder_(std::move(folder)) {}

 private:
  std::string folder_;
};

}  // namespace halfstep::checkpoint
