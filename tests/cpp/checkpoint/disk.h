// Stands between the library and the system's file calls, through the linker's --wrap. It makes
// them fail, and knows what a power cut could leave. No fsync reaches the real disk.
#pragma once

#include <map>

#include "common.h"

namespace halfstep::test {

struct Fault {
  enum Kind : std::uint8_t {
    none,
    refusal,  ///< One call fails.
    lie,      ///< One call takes effect and yet fails, as over a network.
    death,    ///< Neither that call nor any later one of the rank happens.
    stutter,  ///< Every other call is interrupted, and reads and writes are short.
  };

  Kind kind = none;
  int rank = 0;  ///< 0 or 1.
  int call = 0;  ///< Counted among the rank's.
  int code = EIO;
};

/// How a network file system differs from a local one, for as long as this lives.
struct Mount {
  Mount();
  ~Mount();
  Mount(const Mount&) = delete;
  Mount& operator=(const Mount&) = delete;

  bool caches_missing_names = false;  ///< `stat` finds nothing until a folder has been opened.
  int folder_sync_error = 0;
  int rename_error = 0;
  std::function<void()> before_each_call{};
};

/// A manifest and the files that it names, with their contents.
using Image = std::map<std::string, std::string>;

/// One at a time. It watches the calls below `root`, which must be empty.
class Disk {
 public:
  Disk(Path root, Path folder);
  ~Disk();
  Disk(const Disk&) = delete;
  Disk& operator=(const Disk&) = delete;

  /// Starts to count anew.
  void arm(const Fault& fault);
  /// The name of the call that the fault has hit, or nothing.
  [[nodiscard]] const std::string& hit() const { return hit_; }
  /// What a power cut could have left in the folder at any time since the last call of this. Of a
  /// file, only what was synced lasts. Of a folder's unsynced changes, any may.
  std::set<Image> take_power_cuts();

  // For the wrappers.
  static long on_path(const std::string& call, const Path& path, const std::function<long()>& real,
                      const Path& target = {});
  static long on_file(const std::string& call, int file, const std::function<long()>& real);
  static std::size_t length(std::size_t wanted);

 private:
  /// A file's synced content, or a folder. Null for a name that is gone.
  using Node = std::shared_ptr<std::string>;
  using Names = std::map<std::string, Node>;

  long pass(const std::string& call, const Path& path, const std::function<long()>& real,
            const Path& target);
  void note(const std::string& call, const Path& path, const Path& target);
  void add_power_cuts();

  Path root_;
  Path folder_;
  Fault fault_;
  std::array<int, 2> calls_{};
  std::string hit_;
  std::map<int, Path> open_;
  Names live_;
  Names durable_;
  std::vector<std::pair<std::string, Node>> unsynced_;
  std::set<Image> cuts_;
};

}  // namespace halfstep::test
