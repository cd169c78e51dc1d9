#include "reader.h"

#include <cstring>
#include <future>
#include <thread>

#include "checkpoint/files.h"
#include "core/text.h"
#include "monitor/log_file.h"
#include "words.h"

namespace halfstep::cli::report {
namespace {

constexpr std::int64_t kFormatVersion = 1;
constexpr std::size_t kBlockBytes = 1 << 20;
constexpr std::size_t kLongestLine = 16 << 20;

/// Whole lines.
struct Block {
  std::int64_t first_line;
  std::string text;

  /// Calls `take(number, line)` for each that is not blank.
  template <class Take>
  void for_lines(const Take& take) const {
    std::int64_t number = first_line;
    for (std::string_view rest = text; !rest.empty(); ++number) {
      std::string_view line = rest.substr(0, rest.find('\n'));
      rest.remove_prefix(std::min(line.size() + 1, rest.size()));
      if (line.starts_with("\xEF\xBB\xBF")) line.remove_prefix(3);
      line = line.substr(0, line.find_last_not_of(" \t\r") + 1);
      if (!line.empty()) take(number, line);
    }
  }
};

Tape parsed(const Block& block) {
  Tape tape;
  block.for_lines([&](std::int64_t number, std::string_view line) { tape.add(number, line); });
  return tape;
}

std::uint64_t written_bytes(const checkpoint::Descriptor& log) {
  const std::uint64_t written = monitor::before_zero_tail(
      log.size(), [&](std::uint64_t offset, std::size_t bytes) { return log.read(offset, bytes); });
  return written == 0 ? log.size() : written;  // Nothing but zeros is no log.
}

struct Start {
  std::int64_t line;
  std::int64_t step;
  std::size_t next_lower = 0;  ///< The next start at an earlier step.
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

    // Parsing is most of the work, so other threads do it, a few blocks ahead.
    const std::size_t ahead = std::clamp(std::thread::hardware_concurrency(), 1U, 8U);
    std::deque<std::future<Tape>> parsing;
    const auto take_oldest = [&] {
      const Tape tape = parsing.front().get();
      parsing.pop_front();
      for (const Tape::Line& line : tape.lines) take(tape, line);
    };
    for_blocks([&](Block block, std::uint64_t done) {
      parsing.push_back(std::async(parsed, std::move(block)));
      if (parsing.size() > ahead) take_oldest();
      progress(done, bytes_);
    });
    while (!parsing.empty()) take_oldest();
    add_resumes();
    return std::move(run_);
  }

 private:
  [[noreturn]] void fail(std::int64_t line, const std::string& flaw) const {
    throw std::runtime_error(
        cat("Cannot read '", file_.path().native(), "', line ", line, ": ", flaw, "."));
  }

  template <class Take>
  void for_blocks(const Take& take_block) const {
    std::string text;
    std::int64_t line = 1;
    for (std::uint64_t done = 0; done < bytes_;) {
      const std::size_t more = std::min<std::uint64_t>(kBlockBytes, bytes_ - done);
      text += file_.read(done, more);
      done += more;
      if (std::min(text.find('\n'), text.size()) > kLongestLine)
        fail(line, cat("it is longer than ", kLongestLine >> 20, " MiB"));
      const std::size_t whole = done == bytes_ ? text.size() : text.rfind('\n') + 1;
      if (whole == 0) continue;
      Block block{line, text.substr(0, whole)};
      for (auto at = text.find('\n'); at != std::string::npos; at = text.find('\n', at + 1)) ++line;
      text.erase(0, whole);
      take_block(std::move(block), done);
    }
  }

  /// A bin cannot give a step back, so what is superseded must be known beforehand.
  void find_starts(const Progress& progress) {
    for_blocks([&](const Block& block, std::uint64_t /*done*/) {
      progress(0, bytes_);
      block.for_lines([&](std::int64_t number, std::string_view line) {
        constexpr std::string_view kWord = "\"start\"";
        if (::memmem(line.data(), line.size(), kWord.data(), kWord.size()) != nullptr)
          note_if_start(number, line);
      });
    });
    for (std::size_t i = starts_.size(); i-- > 0;)
      starts_[i].next_lower = first_below(i + 1, starts_[i].step);
  }

  void note_if_start(std::int64_t number, std::string_view text) {
    Tape tape;
    tape.add(number, text);
    if (!tape.lines[0].flaw.empty()) return;
    try {
      const Value line(tape, 0);
      if (line["type"].text() == "start") starts_.push_back({number, line["step"].count()});
    } catch (const Flaw&) {
      return;  // The second pass reports it, unless an earlier line is damaged too.
    }
  }

  /// The first start, from this one on, that is before `step`.
  [[nodiscard]] std::size_t first_below(std::size_t from, std::int64_t step) const {
    while (from < starts_.size() && starts_[from].step >= step) from = starts_[from].next_lower;
    return from;
  }

  void take(const Tape& tape, const Tape::Line& line) {
    if (run_.cut_line != 0) fail(run_.cut_line, cat(suspicion(), "it is cut short"));
    if (line.cut) {
      run_.cut_line = line.number;
      return;
    }
    try {
      require<Flaw>(line.flaw.empty(), line.flaw);
      take(Value(tape, line.root), line.number);
    } catch (const Flaw& flaw) {
      fail(line.number, cat(suspicion(), flaw.what()));
    }
  }

  [[nodiscard]] const char* suspicion() const {
    return started_ ? "" : "this is not a halfstep log: ";
  }

  void take(const Value& line, std::int64_t number) {
    const std::string_view type = line["type"].text();
    if (type == "start") return take_start(line);
    require<Flaw>(started_, "it does not begin with a line of type 'start'");
    if (!Run::knows(type)) {
      // A later halfstep may have written it. It may also be damage, so the report tells of it.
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
    require<Flaw>(line["format"].text() == "halfstep-log", "its format is not 'halfstep-log'");
    started_ = true;
    const std::int64_t version = line["format_version"].count();
    require<Flaw>(version == kFormatVersion, "it has format version ", version,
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
