// A scratch file that holds state. It has no name, so it is gone however the process ends.
//
// Its arrays are mapped into memory, so that checkpoints and the user read and write them like any
// other. A step goes around the mappings and the page cache, by direct I/O: that needs no page
// fault, and an error is a return value and not a signal. Linux keeps the two views alike as long
// as they are not used at once.
#pragma once

#include <sys/types.h>

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>

#include "core/portable.h"

namespace halfstep::offload {

class StateFile : public std::enable_shared_from_this<StateFile> {
 public:
  /// Direct I/O's offsets, lengths and addresses are multiples of this.
  static constexpr std::size_t kPage = 4096;

  /// Creates the folder if need be. Throws ArgumentError if no file can be made there.
  explicit StateFile(const std::string& folder);
  ~StateFile();
  StateFile(const StateFile&) = delete;
  StateFile& operator=(const StateFile&) = delete;

  /// Takes disk space for later allocations of so many bytes. Throws Error if there is too little.
  void reserve(std::size_t bytes);
  /// Zeroed memory that lives in the file. Any thread may free it, which frees its disk space.
  std::shared_ptr<void> allocate(std::size_t bytes);
  /// Where an address from `allocate` lies in the file. Empty for any other.
  [[nodiscard]] std::optional<u64> offset_of(const void* address) const;

  /// These two throw Error. Several threads may call them at once.
  void read(u64 offset, std::span<char> into) const;
  void write(u64 offset, std::span<char> from) const;

  /// Takes the pages that were used through the mappings out of the process's resident memory.
  void unmap_pages() const;
  /// Also writes them to the disk, and takes them out of the page cache. Throws Error.
  void evict() const;
  /// Throws StepError in a forked child, which would write to its parent's state.
  void check_process() const;

 private:
  struct Mapping {
    u64 offset;
    std::size_t bytes;
  };

  /// Finds the first free range of this length, and makes it zero and backed by the disk.
  u64 make_room(std::size_t length);
  [[nodiscard]] bool punch_hole(u64 offset, std::size_t length) const;
  void free(void* start);
  void transfer(u64 offset, std::span<char> memory, bool writes) const;

  std::string folder_;
  int cached_ = -1;  // The file, opened for the mappings.
  int direct_ = -1;  // The file, opened for direct I/O where the file system has that.
  pid_t owner_;
  u64 used_ = 0;  // The file is zero from here on.
  u64 size_ = 0;
  mutable std::mutex mutex_;
  std::map<const char*, Mapping> mappings_;
};

}  // namespace halfstep::offload
