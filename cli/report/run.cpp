#include "run.h"

#include "core/text.h"
#include "log_value.h"
#include "words.h"

namespace halfstep::cli::report {
namespace {

constexpr std::size_t kLongestEvent = 1000;
constexpr std::size_t kLongestError = 8000;
constexpr std::size_t kMostCulprits = 1000;
constexpr std::size_t kMostRanksBlamed = 4096;
constexpr std::size_t kMostPhases = 12;
constexpr std::size_t kMostSections = 16;

void append(std::string& list, const char* separator, const std::string& item) {
  list += list.empty() ? item : separator + item;
}

std::vector<double> numbers_in(const Value& list) {
  std::vector<double> numbers;
  for (const Value item : list.items()) numbers.push_back(item.number());
  return numbers;
}

Section section_in(const Value& item) {
  Section section{clipped(item["name"].text()),
                  {{{item["min"].number(), item["min_rank"].count()},
                    {item["median"].number(), item["median_rank"].count()},
                    {item["max"].number(), item["max_rank"].count()}}},
                  {}};
  if (const auto rate = item.find("throughput")) section.throughput = (*rate)["median"].number();
  return section;
}

}  // namespace

void Events::add(std::int64_t step, std::string_view text) {
  ++count;
  if (kept.size() == kKept) kept.erase(kept.begin() + kKept / 2);
  kept.push_back({step, clipped(text, kLongestEvent)});
  marks.at(step).add(1);
}

void Events::blame(std::int64_t step, std::string_view name, std::optional<std::int64_t> rank,
                   double worst, std::int64_t part) {
  const std::pair key{clipped(name), part};
  if (culprits.size() == kMostCulprits && !culprits.contains(key)) return;
  Culprit& culprit = culprits[key];
  if (culprit.count == 0) culprit = {key.first, 1, step, step, {}, 0};
  // Several ranks may name the same tensor in one step.
  if (step != culprit.last) ++culprit.count;
  culprit.last = step;
  culprit.worst = std::max(culprit.worst, worst);
  if (rank && culprit.ranks.size() < kMostRanksBlamed) culprit.ranks.insert(*rank);
}

Run::Adder Run::adder_of(std::string_view type) {
  static constexpr std::array<std::pair<std::string_view, Adder>, 7> kAdders{
      {{"step", &Run::add_step},
       {"values", &Run::add_values},
       {"tensors", &Run::add_tensors},
       {"warning", &Run::add_warning},
       {"error", &Run::add_error},
       {"replicas", &Run::add_replicas},
       {"stragglers", &Run::add_stragglers}}};
  for (const auto& [name, adder] : kAdders) {
    if (name == type) return adder;
  }
  return nullptr;
}

void Run::add(std::string_view type, const Value& line) {
  const std::int64_t step = line["step"].count();
  extent.add(static_cast<double>(step));
  if (const Adder adder = adder_of(type)) (this->*adder)(step, line);
}

void Run::add_step(std::int64_t step, const Value& line) {
  ++steps;
  norm.add(step, line["grad_norm"].number());
  if (const auto value = line.find("loss_scale")) scale.add(step, value->number());
  if (const auto time = line.find("time")) {
    if (time->number() > clock_) seconds += time->number() - clock_;
    clock_ = time->number();
  }
  if (const auto timings = line.find("timings")) {
    for (const Value phase : timings->members()) {
      Envelope* times = phases.find_or_add(phase.key, kMostPhases);
      if (times != nullptr && !phase.is_null()) times->add(phase.number());
    }
  }
  if (const auto norms = line.find("group_norms")) {
    for (const Value group : norms->members()) {
      if (group.is_null()) continue;
      if (Series* series = groups.find_or_add(group.key, kMostGroups))
        series->add(step, group.number());
    }
  }
  if (!line["skipped"].flag()) {
    if (const auto value = line.find("clip_coef")) clip.add(step, value->number());
    return;
  }
  ++skipped;
  const std::string_view reason = line["reason"].text();
  if (reason == "non_finite") return add_non_finite(step, line);
  if (reason == "spike") return add_spike(step, line);
  (*this)[Kind::warning].add(step, cat("Skipped: ", reason));
}

void Run::add_non_finite(std::int64_t step, const Value& line) {
  Events& events = (*this)[Kind::non_finite];
  std::string text;
  std::int64_t listed = 0;
  for (const Value item : line["non_finite"].items()) {
    ++listed;
    const std::string_view name = item["name"].text();
    const std::int64_t rank = item["rank"].count();
    std::string found;
    for (const auto& [key, word] :
         {std::pair{"nans", " NaN"}, {"infs", " inf"}, {"too_large", " too large"}}) {
      const auto count = item.find(key);
      if (count && count->count() > 0) append(found, ", ", with_commas(count->count()) + word);
    }
    append(text, "; ", cat(clipped(name), " on rank ", rank, found.empty() ? "" : ": ", found));
    events.blame(step, name, rank);
  }
  if (const auto more = line.find("more"); more && more->count() > 0) {
    append(text, "; ", cat("and ", more->count(), " more"));
    const std::int64_t total = listed + std::min(more->count(), std::int64_t{1} << 62);
    events.most_in_cut_list = std::max(events.most_in_cut_list, total);
  }
  events.add(step, text.empty() ? "The norm is not finite." : text);
}

void Run::add_spike(std::int64_t step, const Value& line) {
  Events& events = (*this)[Kind::spike];
  std::string text = cat("Norm ", brief(line["grad_norm"].number()), ", above the limit of ",
                         brief(line["spike_limit"].number()));
  for (const Value item : line["grown"].items()) {
    const std::string_view name = item["name"].text();
    text += cat("; ", clipped(name), ": ", brief(item["norm"].number()));
    if (const auto usual = item.find("usual")) text += cat(", usually ", brief(usual->number()));
    events.blame(step, name, std::nullopt, item["norm"].number());
  }
  events.add(step, text);
}

void Run::add_values(std::int64_t step, const Value& line) {
  for (const Value item : line.members()) {
    const std::string_view name = item.key;
    if (name == "type" || name == "step" || item.is_null()) continue;
    const double value = item.number();
    Series* series = name == "loss" ? &loss : values.find_or_add(name, kMostValues);
    if (series != nullptr) series->add(step, value);
  }
}

void Run::add_warning(std::int64_t step, const Value& line) {
  (*this)[Kind::warning].add(step, line["text"].text());
}

void Run::add_error(std::int64_t step, const Value& line) {
  error = {step, clipped(line["text"].text(), kLongestError)};
  (*this)[Kind::error].add(step, error->text);
}

void Run::add_replicas(std::int64_t step, const Value& line) {
  ++replica_checks;
  Events& events = (*this)[Kind::mismatch];
  std::string text;
  for (const Value item : line["mismatches"].items()) {
    const std::string_view name = item["name"].text();
    std::string odd;
    for (const Value rank : item["ranks"].items()) {
      append(odd, ", ", cat(rank.count()));
      events.blame(step, name, rank.count());
    }
    if (odd.empty()) events.blame(step, name, std::nullopt);
    append(text, "; ",
           cat(clipped(name), " (", clipped(item["tensor"].text()), ") differs",
               odd.empty() ? "" : " on rank ", odd));
  }
  if (!text.empty()) events.add(step, text);
}

void Run::add_stragglers(std::int64_t step, const Value& line) {
  const std::vector<double> compute = numbers_in(line["compute"]);
  const std::vector<double> waiting = numbers_in(line["waiting"]);
  line["waiting"].expect(waiting.size() == compute.size(), "one item for each rank");
  // Under DDP each optimizer steps alone, so the start line counts one rank.
  ranks = std::max<std::int64_t>(ranks, std::ssize(compute));
  // A resume may change the number of ranks, and with it what each does.
  if (rank_times.size() != compute.size()) rank_times.assign(compute.size(), {});
  for (std::size_t rank = 0; rank < compute.size(); ++rank) {
    rank_times[rank].compute.add(compute[rank]);
    rank_times[rank].waiting.add(waiting[rank]);
  }
  sections.clear();
  for (const Value item : line["sections"].items()) {
    Section section = section_in(item);
    if (sections.size() < kMostSections) sections.push_back(std::move(section));
  }
  Events& events = (*this)[Kind::slow];
  std::string text;
  for (const Value item : line["slow"].items()) {
    const std::int64_t rank = item["rank"].count();
    const std::string_view section = item["section"].text();
    const double ratio = item["ratio"].number();
    append(text, "; ",
           cat("rank ", rank, " takes ", brief(ratio), " times as long in ", clipped(section)));
    events.blame(step, section, rank, ratio, rank);
  }
  if (!text.empty()) events.add(step, text);
}

}  // namespace halfstep::cli::report
