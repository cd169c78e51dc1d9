// The interface through which checkpoints reach an object store, or any other place that is no
// mounted file system. Python's is fsspec.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace halfstep {

struct ByteRange {
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
};

struct StoreEntry {
  std::string name;  ///< Without the folder's.
  std::uint64_t bytes = 0;
};

/// A file that is written from its start to its end. The destructor gives up an unfinished one.
class Upload {
 public:
  virtual ~Upload() = default;

  virtual void write(std::string_view bytes) = 0;
  /// Returns once the file is stored for good.
  virtual void finish() = 0;
};

/// A path is the one given to `save` or `load`, followed by "/" and a name. A failure throws any
/// std::exception, and is not tried again. A background save calls from a thread of its own.
class Store {
 public:
  virtual ~Store() = default;

  /// Empty if there is no such file. Must not answer from a cache.
  virtual std::optional<std::uint64_t> size(const std::string& file) = 0;
  /// The files and folders in a folder, which need not exist. Must not answer from a cache.
  virtual std::vector<StoreEntry> list(const std::string& folder) = 0;
  virtual std::vector<std::string> read(const std::string& file,
                                        std::span<const ByteRange> ranges) = 0;
  /// Makes the file's folders too, if the store has folders.
  virtual std::unique_ptr<Upload> create(const std::string& file, std::uint64_t bytes) = 0;
  /// Replaces `to` in one step, or throws if there is no `from`. A copy and a removal will do.
  virtual void rename(const std::string& from, const std::string& to) = 0;
  /// A file that is not there is no error.
  virtual void remove(const std::string& file) = 0;
};

}  // namespace halfstep
