#include "monitor/stragglers/timeline.h"

#include <algorithm>
#include <chrono>
#include <map>
#include <utility>

#include "backend/cuda/cuda_backend.h"

namespace halfstep::stragglers {
namespace {

class HostClock final : public DeviceClock {
 public:
  bool mark(std::size_t slot, void* /*stream*/) override {
    if (moments_.size() <= slot) moments_.resize(slot + 1);
    moments_[slot] = std::chrono::steady_clock::now();
    return true;
  }
  double seconds_between(std::size_t earlier, std::size_t later) override {
    return std::chrono::duration<double>(moments_[later] - moments_[earlier]).count();
  }

 private:
  std::vector<std::chrono::steady_clock::time_point> moments_;
};

/// A section in one step.
struct Sample {
  bool waits = false;
  double calls = 0;
  double seconds = 0;
  double own = 0;
  double end = 0;
  double work = 0;
};

template <class Item, class Value>
Quartiles quartiles(const std::vector<Item>& items, const Value& value) {
  if (items.empty()) return {};
  std::vector<double> values(items.size());
  std::ranges::transform(items, values.begin(), value);
  // Marks on different streams may come out of order.
  for (double& x : values) x = std::max(x, 0.0);
  std::ranges::sort(values);
  const std::size_t last = values.size() - 1;
  return {values[last / 4], values[last / 2], values[last - last / 4]};
}

Figures figures_of(std::vector<Sample> samples, std::size_t steps) {
  Figures figures{.waits = std::ranges::all_of(samples, &Sample::waits),
                  .regular = 2 * samples.size() >= steps,
                  .calls = std::max(1.0, quartiles(samples, &Sample::calls).median),
                  .seconds = quartiles(samples, &Sample::seconds).median,
                  .own = quartiles(samples, &Sample::own),
                  .end = quartiles(samples, &Sample::end).median};
  std::erase_if(samples, [](const Sample& s) { return s.work <= 0 || s.seconds <= 0; });
  figures.work = quartiles(samples, &Sample::work).median;
  figures.throughput = quartiles(samples, [](auto& s) { return s.work / s.seconds; }).median;
  figures.own_per_work = quartiles(samples, [](auto& s) { return s.own / s.work; });
  return figures;
}

}  // namespace

std::unique_ptr<DeviceClock> make_clock(Device device) {
  if (device.type == DeviceType::cuda) return cuda::make_clock(device);
  return std::make_unique<HostClock>();
}

/// Gives each moment of a step to one of: waiting, the innermost section, or no section.
class Timeline::Sums {
 public:
  /// `at` has each mark's seconds from the step's start.
  void add(const std::vector<Span>& spans, const std::vector<double>& at) {
    std::map<std::string_view, Sample> found;
    std::vector<bool> waits;
    Sample outside{.seconds = at.back(), .own = at.back(), .end = at.back()};
    double waiting = 0;
    for (const Span& span : spans) {
      const double seconds = at[span.end] - at[span.begin];
      const bool in_wait = span.parent && waits[*span.parent];
      waits.push_back(in_wait || span.options.waits);
      if (!in_wait) (span.parent ? found[spans[*span.parent].name] : outside).own -= seconds;
      if (!in_wait && span.options.waits) waiting += seconds;
      if (span.name.empty()) continue;

      if (sections_.try_emplace(span.name).second) order_.push_back(span.name);
      Sample& sample = found[span.name];
      sample.waits = waits.back();
      if (!sample.waits) sample.own += seconds;
      if (!is_in_namesake(spans, span)) sample.seconds += seconds;
      sample.end = std::max(sample.end, at[span.end]);
      sample.work += span.options.work.value_or(0);
      if (span.resumed) continue;
      sample.calls += 1;
      outside.end = std::min(outside.end, at[span.begin]);
    }
    for (const auto& [name, sample] : found) sections_[std::string(name)].push_back(sample);
    outside_.push_back(outside);
    busy_.push_back(at.back() - waiting);
    waiting_.push_back(waiting);
  }

  [[nodiscard]] RankTimes times() const {
    const std::size_t steps = busy_.size();
    RankTimes times{{.steps = std::ssize(busy_),
                     .busy = quartiles(busy_, std::identity{}).median,
                     .waiting = quartiles(waiting_, std::identity{}).median,
                     .outside = figures_of(outside_, steps)},
                    {}};
    for (const std::string& name : order_) {
      times.sections.push_back({name, figures_of(sections_.at(name), steps)});
    }
    return times;
  }

 private:
  static bool is_in_namesake(const std::vector<Span>& spans, const Span& span) {
    for (auto outer = span.parent; outer; outer = spans[*outer].parent) {
      if (spans[*outer].name == span.name) return true;
    }
    return false;
  }

  std::vector<std::string> order_;
  std::map<std::string, std::vector<Sample>> sections_;
  std::vector<Sample> outside_;
  std::vector<double> busy_;
  std::vector<double> waiting_;
};

std::size_t Timeline::mark(void* stream) {
  if (current_.spoiled) return 0;
  current_.spoiled = true;  // Stays set if the clock throws.
  if (free_slots_.empty()) free_slots_.push_back(slots_++);
  if (current_.marks.size() == kMostMarks || !clock_->mark(free_slots_.back(), stream)) return 0;
  current_.spoiled = false;
  current_.marks.push_back(free_slots_.back());
  free_slots_.pop_back();
  return current_.marks.size() - 1;
}

void Timeline::add_span(std::size_t depth, std::optional<double> work, std::size_t begin,
                        bool resumed) {
  if (current_.spoiled) return;
  Open& open = open_[depth];
  open.span = current_.spans.size();
  const auto parent = depth == 0 ? std::nullopt : std::optional(open_[depth - 1].span);
  current_.spans.push_back({open.name, {work, open.waits}, parent, resumed, begin, begin});
}

void Timeline::close_from(std::size_t depth, void* stream) {
  const std::size_t now = mark(stream);
  for (; !current_.spoiled && depth < open_.size(); ++depth) {
    current_.spans[open_[depth].span].end = now;
  }
}

Stragglers::Token Timeline::begin(std::string_view name, const SectionOptions& options,
                                  void* stream) {
  const std::size_t now = mark(stream);
  open_.push_back({++last_token_, std::string(name), options.waits});
  add_span(open_.size() - 1, options.work, now, false);
  return last_token_;
}

void Timeline::end(Stragglers::Token token, void* stream) {
  const auto found = std::ranges::find(open_, token, &Open::token);
  if (found == open_.end()) return;
  close_from(found - open_.begin(), stream);
  open_.erase(found, open_.end());
}

void Timeline::start_step(void* stream) {
  release(current_);
  // A wait without a name that is still open was left by an exception.
  std::erase_if(open_, [](const Open& open) { return open.name.empty(); });
  mark(stream);
  for (std::size_t depth = 0; depth < open_.size(); ++depth) add_span(depth, {}, 0, true);
}

void Timeline::end_step(void* stream) {
  close_from(0, stream);
  if (!current_.spoiled) finished_.push_back(std::exchange(current_, {}));
  if (finished_.size() > kMostSteps) {
    release(finished_.front());
    finished_.pop_front();
  }
  start_step(stream);
}

void Timeline::release(Step& step) {
  free_slots_.insert(free_slots_.end(), step.marks.begin(), step.marks.end());
  step = {};
}

void Timeline::forget() {
  for (Step& step : finished_) release(step);
  finished_.clear();
  release(current_);
}

void Timeline::restart(void* stream) {
  forget();
  start_step(stream);
}

void Timeline::stop() {
  forget();
  open_.clear();
}

RankTimes Timeline::summarize(void* stream) {
  const auto is_new = [](const Span& span) { return !span.name.empty() && !span.resumed; };
  if (finished_.empty() && std::ranges::any_of(current_.spans, is_new)) end_step(stream);
  Sums sums;
  for (const Step& step : finished_) {
    std::vector<double> at(step.marks.size());
    for (std::size_t i = 1; i < at.size(); ++i) {
      at[i] = clock_->seconds_between(step.marks[0], step.marks[i]);
    }
    sums.add(step.spans, at);
  }
  return sums.times();
}

}  // namespace halfstep::stragglers
