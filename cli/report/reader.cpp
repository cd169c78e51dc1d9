// Reading a log: its lines, their damage, and which of them a resume superseded.
#include <cstring>

#include "checkpoint/files.h"
#include "core/text.h"
#include "log_value.h"
#include "monitor/log_file.h"
#include "run.h"
#include "words.h"

namespace halfstep::cli::report {
namespace {

constexpr std::int64_t kFormatVersion = 1;
constexpr std::size_t kBlockBytes = 1 << 20;
constexpr std::size_t kLongestLine = 16 << 20;

/// The line is valid JSON as far as it goes, but ends early.
class TruncatedLine : public LineError {
 public:
  TruncatedLine() : LineError("it is cut short") {}
};

/// Throws LineError. Bytes that are not UTF-8 are read as U+FFFD.
LogJson parse_line(std::string_view line) {
  // The parser stops at a zero byte, and has no limit on depth.
  require<LineError>(line.find('\0') == std::string_view::npos, "it has a zero byte");
  constexpr int kMaxDepth = 16;
  int depth = 0;
  bool quoted = false;
  for (std::size_t i = 0; i < line.size(); ++i) {
    const char c = line[i];
    if (c == '\\') ++i;
    if (c == '"') quoted = !quoted;
    if (!quoted) depth += int{c == '[' || c == '{'} - int{c == ']' || c == '}'};
    require<LineError>(depth <= kMaxDepth, "it nests more than ", kMaxDepth, " deep");
  }
  const std::string text = as_utf8(line);
  try {
    return LogJson::parse(text);
  } catch (const LogJson::parse_error& error) {
    if (error.byte > text.size() && depth > 0) throw TruncatedLine();
    throw LineError(cat("it is not valid JSON at column ", error.byte));
  } catch (const LogJson::out_of_range&) {
    throw LineError("it is not valid JSON: a number is too large");
  }
}

std::uint64_t written_bytes(const checkpoint::Descriptor& log) {
  const std::uint64_t written = monitor::before_zero_tail(
      log.size(), [&](std::uint64_t offset, std::size_t bytes) { return log.read(offset, bytes); });
  return written == 0 ? log.size() : written;  // A file of only zeros is reported as damaged.
}

struct Start {
  std::int64_t line;
  std::int64_t step;
  std::size_t next_lower = 0;  ///< The index of the next start line with an earlier step.
  std::int64_t superseded = 0;
};

class Reader {
 public:
  explicit Reader(const std::filesystem::path& log)
      : file_(checkpoint::open_to_read(log)), bytes_(written_bytes(file_)) {}

  Run read(const Progress& progress) {
    const std::string head = file_.read(0, std::min<std::uint64_t>(bytes_, 2));
    if (head == "\xFF\xFE" || head == "\xFE\xFF") fail(1, "it is in UTF-16. Save it as UTF-8");
    find_starts(progress);
    for_lines([&](std::uint64_t done) { progress(done, bytes_); },
              [&](std::int64_t number, std::string_view line) { read_line(number, line); });
    add_resumes();
    return std::move(run_);
  }

 private:
  [[noreturn]] void fail(std::int64_t line, const std::string& reason) const {
    throw std::runtime_error(
        cat("Cannot read '", file_.path().native(), "', line ", line, ": ", reason, "."));
  }

  /// Calls `take_line(number, line)` for each line that is not blank, and `on_block(bytes_done)`
  /// after each block of the file.
  template <class OnBlock, class Take>
  void for_lines(const OnBlock& on_block, const Take& take_line) const {
    std::string text;
    std::int64_t number = 1;
    for (std::uint64_t done = 0; done < bytes_;) {
      const std::size_t more = std::min<std::uint64_t>(kBlockBytes, bytes_ - done);
      text += file_.read(done, more);
      done += more;
      if (std::min(text.find('\n'), text.size()) > kLongestLine)
        fail(number, cat("it is longer than ", kLongestLine >> 20, " MiB"));
      const std::size_t whole = done == bytes_ ? text.size() : text.rfind('\n') + 1;
      for (std::string_view rest(text.data(), whole); !rest.empty(); ++number) {
        std::string_view line = rest.substr(0, rest.find('\n'));
        rest.remove_prefix(std::min(line.size() + 1, rest.size()));
        if (line.starts_with("\xEF\xBB\xBF")) line.remove_prefix(3);
        line = line.substr(0, line.find_last_not_of(" \t\r") + 1);
        if (!line.empty()) take_line(number, line);
      }
      text.erase(0, whole);
      on_block(done);
    }
  }

  /// The first pass. A step cannot be removed from a bin, so resumes must be known beforehand.
  void find_starts(const Progress& progress) {
    for_lines([&](std::uint64_t /*done*/) { progress(0, bytes_); },
              [&](std::int64_t number, std::string_view line) { note_if_start(number, line); });
    for (std::size_t i = starts_.size(); i-- > 0;)
      starts_[i].next_lower = first_below(i + 1, starts_[i].step);
  }

  void note_if_start(std::int64_t number, std::string_view text) {
    constexpr std::string_view kWord = "\"start\"";
    if (::memmem(text.data(), text.size(), kWord.data(), kWord.size()) == nullptr) return;
    try {
      const LogJson json = parse_line(text);
      const Value line{&json};
      if (line["type"].text() == "start") starts_.push_back({number, line["step"].count()});
    } catch (const LineError&) {
      return;  // The second pass reports the error, unless an earlier line is damaged too.
    }
  }

  /// The index of the first start line, at `from` or later, whose step is below `step`.
  [[nodiscard]] std::size_t first_below(std::size_t from, std::int64_t step) const {
    while (from < starts_.size() && starts_[from].step >= step) from = starts_[from].next_lower;
    return from;
  }

  void read_line(std::int64_t number, std::string_view text) {
    if (run_.cut_line != 0) fail(run_.cut_line, cat(error_prefix(), TruncatedLine().what()));
    try {
      const LogJson json = parse_line(text);
      take(Value{&json}, number);
    } catch (const TruncatedLine&) {
      run_.cut_line = number;  // Only the last line may be truncated.
    } catch (const LineError& error) {
      fail(number, cat(error_prefix(), error.what()));
    }
  }

  [[nodiscard]] const char* error_prefix() const {
    return started_ ? "" : "this is not a halfstep log: ";
  }

  void take(const Value& line, std::int64_t number) {
    const std::string_view type = line["type"].text();
    if (type == "start") return take_start(line);
    require<LineError>(started_, "it does not begin with a line of type 'start'");
    if (!Run::knows(type)) {
      // The line may come from a later halfstep or be damaged, so the report mentions it.
      if (run_.unknown_lines++ == 0) run_.first_unknown_line = number;
      return;
    }
    while (upcoming_ < starts_.size() && starts_[upcoming_].line < number) ++upcoming_;

    // A new run supersedes step 0 too.
    const std::size_t by = first_below(upcoming_, std::max<std::int64_t>(line["step"].count(), 1));
    if (by == starts_.size()) return run_.add(type, line);
    discarded_.add(type, line);
    if (type == "step") ++starts_[by].superseded;
  }

  void take_start(const Value& line) {
    require<LineError>(line["format"].text() == "halfstep-log", "its format is not 'halfstep-log'");
    started_ = true;
    const std::int64_t version = line["format_version"].count();
    require<LineError>(version == kFormatVersion, "it has format version ", version,
                       ", and this halfstep reads version ", kFormatVersion,
                       version > kFormatVersion ? ". Upgrade halfstep" : "");
    static_cast<void>(line["step"].count());
    if (const auto text = line.find("version")) run_.version = clipped(text->text(), 40);
    if (const auto text = line.find("rule")) run_.rule = clipped(text->text(), 40);
    if (const auto count = line.find("ranks")) run_.ranks = count->count();
    run_.pause();
  }

  void add_resumes() {
    for (std::size_t i = 1; i < starts_.size(); ++i) {
      const Start& start = starts_[i];
      run_.superseded += start.superseded;
      run_[Kind::resume].add(start.step, cat(start.step == 0 ? "Began a new run" : "Resumed",
                                             ", superseding ", plural(start.superseded, "step")));
    }
  }

  checkpoint::Descriptor file_;
  std::uint64_t bytes_;
  std::vector<Start> starts_;
  std::size_t upcoming_ = 0;
  bool started_ = false;
  Run run_;
  Run discarded_;  ///< Takes the superseded lines, so that damage in them is found too.
};

}  // namespace

Run read_log(const std::filesystem::path& log, const Progress& progress) {
  return Reader(log).read(progress);
}

}  // namespace halfstep::cli::report
