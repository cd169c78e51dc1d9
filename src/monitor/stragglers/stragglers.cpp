// Stragglers: when the ranks report, and what they exchange.
#include <halfstep/stragglers.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "comm/collectives.h"
#include "comm/wire.h"
#include "core/stopwatch.h"
#include "core/text.h"
#include "monitor/stragglers/judge.h"
#include "monitor/stragglers/timeline.h"

namespace halfstep {
namespace {

using stragglers::RankTimes;

/// The first message of each rank at a report. While disabled, nothing else is sent.
struct Status {
  bool asks_on = false;
  bool asks_off = false;
  bool has_times = false;
  bool failed = false;
};

void check_settings(const StragglerOptions& options) {
  require(options.every >= 0, "every must be 0 or more, not ", options.every, ".");
  require(std::isfinite(options.ratio) && options.ratio > 1,
          "ratio must be finite and above 1, not ", options.ratio, ".");
  require(std::isfinite(options.margin) && options.margin >= 0,
          "margin must be finite and 0 or more, not ", options.margin, ".");
  require(options.patience >= 1, "patience must be 1 or more, not ", options.patience, ".");
}

void compare_settings(Communicator& group, const StragglerOptions& options) {
  Writer list;
  list.text(cat("every ", options.every));
  list.text(cat("ratio ", options.ratio));
  list.text(cat("margin ", options.margin));
  list.text(cat("patience ", options.patience));
  if (const auto found = first_difference(group, list.bytes())) {
    throw ArgumentError(cat("All ranks need the same options for Stragglers, but rank 0 has ",
                            found->first, " and rank ", found->rank, " has ", found->other, "."));
  }
}

template <class Plain>
void write_plain(Writer& out, const Plain& value) {
  out.text({reinterpret_cast<const char*>(&value), sizeof value});
}

template <class Plain>
void read_plain(Reader& in, Plain& value) {
  const std::string_view bytes = in.text();
  require<CommunicationError>(bytes.size() == sizeof value, "Another rank's times make no sense. ",
                              "Do all ranks make the same calls, with one version?");
  std::memcpy(&value, bytes.data(), bytes.size());
}

std::vector<RankTimes> gather_times(Communicator& group, const RankTimes& own) {
  Writer out;
  write_plain(out, own.totals);
  for (const auto& [name, figures] : own.sections) {
    out.text(name);
    write_plain(out, figures);
  }
  std::vector<RankTimes> all;
  for (const std::string& text : gather_texts(group, out.bytes())) {
    Reader in(text);
    RankTimes& times = all.emplace_back();
    read_plain(in, times.totals);
    while (!in.done()) {
      times.sections.push_back({std::string(in.text()), {}});
      read_plain(in, times.sections.back().figures);
    }
  }
  return all;
}

}  // namespace

struct Stragglers::State {
  std::shared_ptr<Communicator> group;
  std::int64_t every;
  stragglers::Timeline timeline;
  stragglers::Judge judge;
  bool enabled = true;
  bool switched = false;  ///< Toggled on this rank since the last report.
  std::int64_t step = 0;
  std::int64_t reported_at = 0;
};

Stragglers::Stragglers(std::shared_ptr<Communicator> group, const StragglerOptions& options) {
  if (!group) group = std::make_shared<Alone>();
  std::unique_ptr<DeviceClock> clock;
  raise_on_all_ranks(*group, [&] {
    check_settings(options);
    clock = stragglers::make_clock(options.device);
  });
  compare_settings(*group, options);
  state_ = std::make_unique<State>(State{std::move(group), options.every,
                                         stragglers::Timeline(std::move(clock)),
                                         stragglers::Judge(options)});
  state_->timeline.restart(nullptr);
}

Stragglers::Stragglers(Stragglers&&) noexcept = default;
Stragglers& Stragglers::operator=(Stragglers&&) noexcept = default;
Stragglers::~Stragglers() = default;

Stragglers::Token Stragglers::begin(std::string_view name, const SectionOptions& options,
                                    void* stream) {
  if (!state_->enabled) return 0;
  require(!name.empty(), "A section needs a name.");
  const double work = options.work.value_or(0);
  require(std::isfinite(work) && work >= 0, "The work of section '", name,
          "' must be finite and 0 or more, not ", work, ".");
  return state_->timeline.begin(name, options, stream);
}

Stragglers::Token Stragglers::begin_wait(void* stream) {
  return state_->enabled ? state_->timeline.begin("", {.waits = true}, stream) : 0;
}

void Stragglers::end(Token token, void* stream) { state_->timeline.end(token, stream); }

std::optional<StragglerReport> Stragglers::step(void* stream) {
  State& state = *state_;
  ++state.step;
  if (state.enabled) state.timeline.end_step(stream);
  if (state.step - state.reported_at != state.every) return std::nullopt;
  return report(stream);
}

std::optional<StragglerReport> Stragglers::report(void* stream) {
  State& state = *state_;
  state.reported_at = state.step;
  RankTimes own;
  std::optional<Failure> failure;
  try {
    own = state.timeline.summarize(stream);
  } catch (const Error& error) {
    failure.emplace(error);
  }

  const bool switched = std::exchange(state.switched, false);
  Stopwatch timer;
  const auto all = gather_values(*state.group, Status{.asks_on = switched && state.enabled,
                                                      .asks_off = switched && !state.enabled,
                                                      .has_times = own.totals.steps > 0,
                                                      .failed = failure.has_value()});
  own.totals.early = timer.lap();
  if (std::ranges::any_of(all, &Status::asks_on)) state.enabled = true;
  if (std::ranges::any_of(all, &Status::asks_off)) state.enabled = false;

  std::optional<StragglerReport> found;
  if (state.enabled && std::ranges::all_of(all, &Status::has_times)) {
    found = state.judge.judge(gather_times(*state.group, own));
    found->step = state.step;
  }
  if (state.enabled) {
    state.timeline.restart(stream);  // The report's own time counts in no step.
  } else {
    state.timeline.stop();
    state.judge.forget();
  }
  if (std::ranges::any_of(all, &Status::failed)) agree(*state.group, failure);
  return found;
}

void Stragglers::set_enabled(bool enabled, void* stream) {
  State& state = *state_;
  if (std::exchange(state.enabled, enabled) == enabled) return;
  state.switched = !state.switched;  // Off and on again is no news to the others.
  state.timeline.stop();
  if (enabled) state.timeline.restart(stream);
}

bool Stragglers::enabled() const { return state_->enabled; }

}  // namespace halfstep
