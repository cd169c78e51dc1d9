#include "monitor/log_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <system_error>
#include <utility>

#include "core/portable.h"
#include "core/text.h"

namespace halfstep::monitor {
namespace {

constexpr std::uint64_t kPiece = 65536;

std::string system_reason() { return std::generic_category().message(errno); }

/// Whether `text` could be the start of a log, however early the log was cut.
bool starts_log(std::string_view text) {
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  text.remove_prefix(smaller(text.find_first_not_of(" \t\r\n"), text.size()));
  const std::string_view line = text.substr(0, text.find('\n'));
  if (line.starts_with('{') && line.find("\"halfstep-log\"") != std::string_view::npos) return true;
  constexpr std::string_view kOpening = R"({"type":"start","step":)";
  const bool cut = line.size() == text.size() && !line.ends_with('}');
  return cut && (line.starts_with(kOpening) || kOpening.starts_with(line));
}

/// Whether `line` is a complete JSON object, as when an editor removed only the line feed.
bool is_whole_line(std::string_view line) {
  int depth = 0;
  bool quoted = false;
  for (std::size_t i = 0; i < line.size(); ++i) {
    if (line[i] == '\\') {
      ++i;
    } else if (line[i] == '"') {
      quoted = !quoted;
    } else if (!quoted && line[i] == '{') {
      ++depth;
    } else if (!quoted && line[i] == '}' && --depth == 0) {
      return true;
    }
  }
  return false;
}

/// The offset after the last byte that `find` finds in a piece of the file, or 0 if it finds none.
template <class Find>
std::uint64_t end_of_last(std::uint64_t size, const ReadBytes& read, const Find& find) {
  while (size > 0) {
    const std::uint64_t begin = size - smaller(size, kPiece);
    const std::size_t last = find(read(begin, size - begin));
    if (last != std::string::npos) return begin + last + 1;
    size = begin;
  }
  return 0;
}

}  // namespace

std::uint64_t before_zero_tail(std::uint64_t size, const ReadBytes& read) {
  return end_of_last(size, read, [](const auto& piece) { return piece.find_last_not_of('\0'); });
}

LogFile::LogFile(std::string path) : path_(std::move(path)) {
  std::error_code shown_by_open;
  std::filesystem::create_directories(std::filesystem::path(path_).parent_path(), shown_by_open);
  file_ = open(path_.c_str(), O_RDWR | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
  if (file_ < 0)
    throw ArgumentError(cat("Cannot open the log '", path_, "': ", system_reason(), "."));
  try {
    resume();
  } catch (...) {
    close(file_);
    throw;
  }
}

LogFile::~LogFile() { close(file_); }

void LogFile::resume() const {
  struct stat status{};
  if (fstat(file_, &status) != 0 || !S_ISREG(status.st_mode) || status.st_size == 0) return;
  const auto read = [this](std::uint64_t offset, std::size_t bytes) {
    std::string text(bytes, '\0');
    if (pread(file_, text.data(), bytes, static_cast<off_t>(offset)) != std::ssize(text)) {
      throw ArgumentError(cat("Cannot read the log '", path_, "': ", system_reason(), "."));
    }
    return text;
  };
  const std::uint64_t size = before_zero_tail(status.st_size, read);
  require(size > 0 && starts_log(read(0, smaller(size, kPiece))), "log_path '", path_,
          "' exists and is not ", "a halfstep log. Choose another path, or remove the file.");
  if (std::cmp_less(size, status.st_size) && ftruncate(file_, static_cast<off_t>(size)) != 0) {
    throw ArgumentError(
        cat("Cannot mend the end of the log '", path_, "': ", system_reason(), "."));
  }
  // The end of the last whole line.
  const auto end = end_of_last(size, read, [](const auto& piece) { return piece.rfind('\n'); });
  if (end == size) return;
  const std::string failure = is_whole_line(read(end, size - end))             ? append("\n")
                              : ftruncate(file_, static_cast<off_t>(end)) != 0 ? system_reason()
                                                                               : "";
  require(failure.empty(), "Cannot mend the last line of the log '", path_, "': ", failure, ".");
}

std::string LogFile::append(std::string_view lines) const {
  for (std::size_t done = 0; done < lines.size();) {
    const ssize_t written = write(file_, lines.data() + done, lines.size() - done);
    if (written < 0 && errno == EINTR) continue;
    if (written <= 0) {
      std::string reason = system_reason();
      const long end = lseek(file_, 0, SEEK_END) - static_cast<long>(done);
      if (done > 0 && ftruncate(file_, end) != 0) reason += ", and its last line is cut";
      return reason;
    }
    done += static_cast<std::size_t>(written);
  }
  return {};
}

}  // namespace halfstep::monitor
