// Any number of steps in a bounded number of bins.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

namespace halfstep::cli::report {

/// `Bin` has merge(). Bins double in width when there are more than `Most`.
template <class Bin, std::size_t Most>
class Timeline {
 public:
  struct Span {
    std::int64_t first;
    std::int64_t last;
    Bin bin;

    [[nodiscard]] double middle() const { return static_cast<double>(first + last) / 2; }
  };

  /// The bin that holds `step`. Steps may come in any order.
  Bin& at(std::int64_t step) {
    auto span = place_of(step);
    while (!holds(span, step) && spans_.size() == Most) {
      widen();
      span = place_of(step);
    }
    if (!holds(span, step)) span = spans_.insert(span, {step, step, {}});
    span->first = std::min(span->first, step);
    span->last = std::max(span->last, step);
    return span->bin;
  }

  /// The bins, in the order of their steps.
  [[nodiscard]] const std::vector<Span>& spans() const { return spans_; }

 private:
  using Place = typename std::vector<Span>::iterator;

  bool holds(Place span, std::int64_t step) const {
    return span != spans_.end() && span->first >> shift_ == step >> shift_;
  }
  Place place_of(std::int64_t step) {
    if (!spans_.empty() && holds(spans_.end() - 1, step)) return spans_.end() - 1;
    return std::partition_point(spans_.begin(), spans_.end(), [&](const Span& span) {
      return span.first >> shift_ < step >> shift_;
    });
  }
  void widen() {
    ++shift_;
    std::vector<Span> wide;
    for (Span& span : spans_) {
      if (wide.empty() || wide.back().first >> shift_ != span.first >> shift_) {
        wide.push_back(std::move(span));
      } else {
        wide.back().last = span.last;
        wide.back().bin.merge(span.bin);
      }
    }
    spans_ = std::move(wide);
  }

  std::vector<Span> spans_;
  int shift_ = 0;
};

/// The mean and range of some values. The range lets one step's spike show among a million.
struct Envelope {
  void add(double value) {
    merge(std::isfinite(value) ? Envelope{value, value, value, 1, 0} : Envelope{.non_finite = 1});
  }
  void merge(const Envelope& other) {
    non_finite += other.non_finite;
    if (other.count == 0) return;
    low = std::min(low, other.low);
    high = std::max(high, other.high);
    count += other.count;
    const double share = static_cast<double>(other.count) / static_cast<double>(count);
    mean = std::clamp(mean * (1 - share) + other.mean * share, low, high);
  }

  double low = HUGE_VAL;
  double high = -HUGE_VAL;
  double mean = 0;
  std::int64_t count = 0;  ///< The number of finite values.
  std::int64_t non_finite = 0;
};

struct Series {
  struct Point {
    std::int64_t step = -1;
    double value = 0;
  };

  void add(std::int64_t step, double value) {
    if (empty() || step < first.step) first = {step, value};
    if (step >= last.step) last = {step, value};
    bins.at(step).add(value);
  }
  [[nodiscard]] bool empty() const { return last.step < 0; }
  [[nodiscard]] Envelope whole() const {
    Envelope all;
    for (const auto& span : bins.spans()) all.merge(span.bin);
    return all;
  }

  Timeline<Envelope, 600> bins;
  Point first;
  Point last;
};

}  // namespace halfstep::cli::report
