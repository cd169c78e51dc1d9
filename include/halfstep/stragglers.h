// Finds the ranks that hold the others up.
#pragma once

#include <halfstep/communicator.h>
#include <halfstep/tensor.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace halfstep {

/// All ranks must give the same options, except for the device.
struct StragglerOptions {
  std::int64_t every = 20;    ///< Steps between reports. With 0, only `report` makes one.
  double ratio = 1.25;        ///< A slow rank takes at least this many times as long in a section,
  double margin = 1e-3;       ///< and loses at least this many seconds a step there,
  std::int64_t patience = 3;  ///< in this many reports in a row.
  Device device{};            ///< On a GPU, times are those of CUDA events.
};

/// One figure over the ranks that have it. The median of an even number is the lower one.
struct RankSpread {
  double min = 0;
  int min_rank = 0;
  double median = 0;
  int median_rank = 0;
  double max = 0;
  int max_rank = 0;
};

struct SectionReport {
  std::string name;
  bool waits = false;
  RankSpread seconds{};                    ///< Seconds in a step, nested sections included.
  std::optional<RankSpread> throughput{};  ///< Work per second.
};

struct SlowRank {
  int rank = 0;
  std::string section;       ///< The section where the rank loses most, or "(outside sections)".
  double ratio = 1;          ///< The rank's time there over the others', without waiting.
  std::int64_t reports = 0;  ///< How many reports in a row have found the rank slow.
  bool is_new = false;       ///< True once in an episode: the time to warn.
};

/// Each rank's times are medians over the last `steps` steps. Ranks are the communicator's.
struct StragglerReport {
  std::int64_t step = 0;  ///< The calls of `Stragglers::step` so far.
  std::int64_t steps = 0;
  std::vector<SectionReport> sections;
  std::vector<double> compute;  ///< Seconds in a step, for each rank.
  std::vector<double> waiting;
  std::vector<SlowRank> slow;
};

/// Describes a slow rank in one sentence.
std::string to_string(const SlowRank& slow);
/// Formats the report as a table.
std::string to_string(const StragglerReport& report);

struct SectionOptions {
  std::optional<double> work{};  ///< Such as tokens. Ranks are compared by time per unit.
  bool waits = false;            ///< The section's time is spent waiting for other ranks.
};

/// Times named sections of a step on each rank, and compares the ranks. One thread at a time may
/// use it. On a GPU, `stream` is the cudaStream_t of the timed work, and only reports wait for it.
class Stragglers {
 public:
  using Token = std::uint64_t;

  /// Collective. Without a group, this rank is alone.
  explicit Stragglers(std::shared_ptr<Communicator> group = {},
                      const StragglerOptions& options = {});
  Stragglers(Stragglers&&) noexcept;
  Stragglers& operator=(Stragglers&&) noexcept;
  ~Stragglers();

  /// Sections may nest and repeat, and differ between ranks.
  [[nodiscard]] Token begin(std::string_view name, const SectionOptions& options = {},
                            void* stream = nullptr);
  /// Begins a wait for other ranks that gets no line of its own in the report.
  [[nodiscard]] Token begin_wait(void* stream = nullptr);
  /// Ends a section, and whatever was begun inside and is still open, as after an exception.
  void end(Token token, void* stream = nullptr);

  /// Ends a step. Every `every` steps it calls `report`, also while switched off.
  std::optional<StragglerReport> step(void* stream = nullptr);
  /// Collective. All ranks get the same report of the steps since the last one, or of the last
  /// 128 of them. There is none while switched off, or if a rank has timed nothing.
  std::optional<StragglerReport> report(void* stream = nullptr);

  /// Affects this rank at once, and the others at the next report. In a conflict, off wins.
  void set_enabled(bool enabled, void* stream = nullptr);
  [[nodiscard]] bool enabled() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace halfstep
