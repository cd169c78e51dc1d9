// The run log's file. Lines go to the system as they come, so a kill can cut only the last.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

namespace halfstep::monitor {

using ReadBytes = std::function<std::string(std::uint64_t offset, std::size_t bytes)>;

/// A file's size, less the zero bytes at its end. A crash leaves those where the size had reached
/// the disk and the lines had not.
std::uint64_t before_zero_tail(std::uint64_t size, const ReadBytes& read);

class LogFile {
 public:
  /// Creates the file and its parent folders, or resumes an existing log. Throws ArgumentError if
  /// it cannot be written, or is some other file.
  explicit LogFile(std::string path);
  ~LogFile();
  LogFile(const LogFile&) = delete;
  LogFile& operator=(const LogFile&) = delete;

  /// Appends all lines or none. Returns the system's reason for a failure, or else an empty string.
  [[nodiscard]] std::string append(std::string_view lines) const;

 private:
  void resume() const;

  std::string path_;
  int file_ = -1;
};

}  // namespace halfstep::monitor
