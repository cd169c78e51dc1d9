// Records one rank's sections, and sums them up when asked.
#pragma once

#include <halfstep/stragglers.h>

#include <deque>

#include "backend/device_ops.h"
#include "monitor/stragglers/judge.h"

namespace halfstep::stragglers {

std::unique_ptr<DeviceClock> make_clock(Device device);

class Timeline {
 public:
  /// Older steps are forgotten, and a step with more marks is left out.
  static constexpr std::size_t kMostSteps = 128;
  static constexpr std::size_t kMostMarks = 8192;

  explicit Timeline(std::unique_ptr<DeviceClock> clock) : clock_(std::move(clock)) {}

  /// A wait may have no name. The token is never 0.
  Stragglers::Token begin(std::string_view name, const SectionOptions& options, void* stream);
  void end(Stragglers::Token token, void* stream);
  /// Ends the step. Open sections continue in the next one.
  void end_step(void* stream);
  /// Forgets all times, and starts a step.
  void restart(void* stream);
  /// Forgets all times and open sections.
  void stop();

  /// Waits for the device. If no step has ended, the sections so far count as one.
  RankTimes summarize(void* stream);

 private:
  /// A timed interval. `begin` and `end` index the step's marks.
  struct Span {
    std::string name;
    SectionOptions options;
    std::optional<std::size_t> parent;
    bool resumed = false;  ///< The span began in an earlier step.
    std::size_t begin = 0;
    std::size_t end = 0;
  };
  struct Step {
    std::vector<std::size_t> marks;  ///< Slots of the clock. The first and last bound the step.
    std::vector<Span> spans;
    bool spoiled = false;
  };
  struct Open {
    Stragglers::Token token;
    std::string name;
    bool waits;
    std::size_t span = 0;
  };
  class Sums;

  std::size_t mark(void* stream);
  void add_span(std::size_t depth, std::optional<double> work, std::size_t begin, bool resumed);
  void close_from(std::size_t depth, void* stream);
  void start_step(void* stream);
  void release(Step& step);
  void forget();

  std::unique_ptr<DeviceClock> clock_;
  std::size_t slots_ = 0;
  std::vector<std::size_t> free_slots_;
  std::deque<Step> finished_;
  Step current_;
  std::vector<Open> open_;
  Stragglers::Token last_token_ = 0;
};

}  // namespace halfstep::stragglers
