// What a report keeps of a run. Its size does not grow with the run's length.
#pragma once

#include <deque>
#include <filesystem>
#include <optional>
#include <set>

#include "layers.h"

namespace halfstep::cli::report {

enum class Kind { error, mismatch, slow, spike, non_finite, warning, resume };
inline constexpr std::array kKinds{Kind::error,      Kind::mismatch, Kind::slow,  Kind::spike,
                                   Kind::non_finite, Kind::warning,  Kind::resume};

/// The most user values (besides the loss) and group norms that a report shows.
inline constexpr std::size_t kMostValues = 12;
inline constexpr std::size_t kMostGroups = 6;

struct Event {
  std::int64_t step;
  std::string text;
};

/// A tensor that events name, or a section in which a rank was slow.
struct Culprit {
  std::string name;
  std::int64_t count = 0;
  std::int64_t first = 0;
  std::int64_t last = 0;
  std::set<std::int64_t> ranks;
  double worst = 0;  ///< A spike's norm, or how many times slower a rank was.
};

/// All events of one kind.
struct Events {
  static constexpr std::size_t kKept = 50;

  void add(std::int64_t step, std::string_view text);
  /// Counts an event against `name`. Each value of `part` makes a separate culprit.
  void blame(std::int64_t step, std::string_view name, std::optional<std::int64_t> rank,
             double worst = 0, std::int64_t part = 0);

  std::int64_t count = 0;
  std::deque<Event> kept;  ///< The earliest and the latest events.
  std::map<std::pair<std::string, std::int64_t>, Culprit> culprits;
  /// The most tensors at fault in one step of those that the log lists only in part, or 0.
  std::int64_t most_in_cut_list = 0;
  Timeline<Envelope, 120> marks;
};

struct Section {
  struct Time {
    double seconds;
    std::int64_t rank;
  };

  std::string name;
  std::array<Time, 3> times;  ///< The minimum, median and maximum over ranks.
  std::optional<double> throughput;
};

struct RankTime {
  Envelope compute;
  Envelope waiting;
};

/// The first few names, in the order in which they came.
template <class T>
struct Named {
  /// The item with this name, or null if it is new and `most` items exist.
  T* find_or_add(std::string_view name, std::size_t most) {
    for (auto& [known, item] : items) {
      if (known == name) return &item;
    }
    if (items.size() < most) return &items.emplace_back(name, T{}).second;
    more = true;
    return nullptr;
  }

  std::vector<std::pair<std::string, T>> items;
  bool more = false;
};

class Run {
 public:
  static bool knows(std::string_view type) { return adder_of(type) != nullptr; }
  /// Adds a line of a known type. Throws LineError.
  void add(std::string_view type, const Value& line);
  /// Leaves the time until the next step out of the run's duration.
  void pause() { clock_ = NAN; }

  Events& operator[](Kind kind) { return events_[static_cast<std::size_t>(kind)]; }
  const Events& operator[](Kind kind) const { return events_[static_cast<std::size_t>(kind)]; }

  std::string version;
  std::string rule;
  std::int64_t ranks = 0;
  std::int64_t superseded = 0;
  std::int64_t cut_line = 0;
  std::int64_t unknown_lines = 0;
  std::int64_t first_unknown_line = 0;

  std::int64_t steps = 0;
  std::int64_t skipped = 0;
  Envelope extent;  ///< The range of steps that any line names.
  double seconds = 0;
  Series loss, norm, clip, scale;
  Named<Series> values, groups;
  Named<Envelope> phases;
  Layers layers;

  std::optional<Event> error;  ///< The last error, with more text than an event keeps.
  std::int64_t replica_checks = 0;
  std::vector<RankTime> rank_times;
  std::vector<Section> sections;  ///< The sections of the last straggler report.

 private:
  using Adder = void (Run::*)(std::int64_t, const Value&);
  static Adder adder_of(std::string_view type);

  void add_step(std::int64_t step, const Value& line);
  void add_non_finite(std::int64_t step, const Value& line);
  void add_spike(std::int64_t step, const Value& line);
  void add_values(std::int64_t step, const Value& line);
  void add_tensors(std::int64_t step, const Value& line) { layers.add(step, line); }
  void add_warning(std::int64_t step, const Value& line);
  void add_error(std::int64_t step, const Value& line);
  void add_replicas(std::int64_t step, const Value& line);
  void add_stragglers(std::int64_t step, const Value& line);

  std::array<Events, kKinds.size()> events_;
  double clock_ = NAN;
};

/// A callback that takes the bytes read and the total.
using Progress = std::function<void(std::uint64_t, std::uint64_t)>;

/// Reads the log up to its current end. An error names the line.
Run read_log(const std::filesystem::path& log, const Progress& progress);

}  // namespace halfstep::cli::report
