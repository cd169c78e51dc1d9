// A rank that takes long in a section either computes slowly there, or waits inside a collective
// that nobody marked. It is to blame only if it also has less known waiting than the others, or
// leaves the section behind them: a rank that waits leaves together with the one it waited for.
#include "monitor/stragglers/judge.h"

#include <algorithm>
#include <map>
#include <utility>

namespace halfstep::stragglers {
namespace {

/// A smaller loss than this share of the step is not worth a warning.
constexpr double kLeastShare = 0.05;

/// A rank's part in a section.
struct Member {
  int rank;
  const Totals* totals;
  const Figures* figures;
  double step_work;  ///< The work of the rank's first section that has any.
};
using Members = std::vector<Member>;

struct Suspect {
  std::string_view section;
  double ratio = 1;
  double loss = 0;           ///< Seconds in a step. 0 for a rank that is not slow.
  bool waits_known = false;  ///< The others' known waits account for the loss.
};

/// For each of two or more members, the median of the others' values. Of an even number it is the
/// higher, which errs on the side of no blame.
template <class Value>
std::vector<double> of_others(const Members& members, const Value& value) {
  std::vector<double> values(members.size());
  std::ranges::transform(members, values.begin(), value);
  std::vector<double> sorted = values;
  std::ranges::sort(sorted);
  const std::size_t middle = (sorted.size() - 1) / 2;
  for (double& x : values) x = sorted[x <= sorted[middle] ? middle + 1 : middle];
  return values;
}

/// Keeps in `suspects` the section in which each rank loses most.
void accuse(std::string_view section, Members members, const StragglerOptions& options,
            std::vector<Suspect>& suspects) {
  std::erase_if(members, [](const Member& m) { return m.figures->waits || !m.figures->regular; });
  if (members.size() < 2) return;
  const bool by_work = std::ranges::all_of(members, [](auto& m) { return m.figures->work > 0; });
  const auto cost = [by_work](const Member& m) {
    return by_work ? m.figures->own_per_work : m.figures->own;
  };
  // The ranks' steps start as far apart as they came to the report.
  const auto leaves = [](const Member& m) { return m.figures->end - m.totals->early; };
  const auto usual = of_others(members, [&](auto& m) { return cost(m).median; });
  const auto usual_high = of_others(members, [&](auto& m) { return cost(m).high; });
  const auto usual_work = of_others(members, [](auto& m) { return m.step_work; });
  const auto usual_busy = of_others(members, [](auto& m) { return m.totals->busy; });
  const auto usual_waiting = of_others(members, [](auto& m) { return m.totals->waiting; });
  const auto usual_leaving = of_others(members, leaves);

  for (std::size_t i = 0; i < members.size(); ++i) {
    const Member& member = members[i];
    const Totals& totals = *member.totals;
    // More tokens in forward excuse a longer backward, even if only forward was told of them.
    const double excuse =
        by_work || usual_work[i] <= 0 ? 1 : std::max(1.0, member.step_work / usual_work[i]);
    const Quartiles own = cost(member);
    const double expected = usual[i] * excuse;
    const double loss = (own.median - expected) * (by_work ? member.figures->work : 1);
    const double least = std::max(options.margin, kLeastShare * (totals.busy + totals.waiting));
    // On a noisy machine medians differ, but the ranks' ranges overlap.
    const bool stands_out = own.low > options.ratio * usual_high[i] * excuse && loss >= least;
    const bool waits_known =
        std::min(totals.busy - usual_busy[i], usual_waiting[i] - totals.waiting) >= loss / 2;
    const bool behind = leaves(member) - usual_leaving[i] >= loss / member.figures->calls / 2;
    if (stands_out && (waits_known || behind) && loss > suspects[member.rank].loss) {
      const double ratio = own.median / std::max(expected, own.median * 1e-6);
      suspects[member.rank] = {section, ratio, loss, waits_known};
    }
  }
}

std::optional<RankSpread> spread_of(std::vector<std::pair<double, int>> values) {
  if (values.empty()) return std::nullopt;
  std::ranges::sort(values);
  const auto [min, min_rank] = values.front();
  const auto [median, median_rank] = values[(values.size() - 1) / 2];
  const auto [max, max_rank] = values.back();
  return RankSpread{min, min_rank, median, median_rank, max, max_rank};
}

SectionReport describe_section(std::string_view name, const Members& members) {
  std::vector<std::pair<double, int>> seconds;
  std::vector<std::pair<double, int>> throughputs;
  for (const Member& member : members) {
    seconds.emplace_back(member.figures->seconds, member.rank);
    if (member.figures->work > 0) throughputs.emplace_back(member.figures->throughput, member.rank);
  }
  return {std::string(name), std::ranges::all_of(members, [](auto& m) { return m.figures->waits; }),
          *spread_of(seconds), spread_of(throughputs)};
}

/// What the others spend in a section beyond the slowest rank's time there, they spend waiting.
void move_hidden_waits(const Members& members, int slowest, StragglerReport& report) {
  const auto slow = std::ranges::find(members, slowest, &Member::rank);
  if (slow == members.end() || !slow->figures->regular) return;
  for (const Member& member : members) {
    if (!member.figures->regular) continue;
    const double hidden = std::clamp(member.figures->own.median - slow->figures->own.median, 0.0,
                                     report.compute[member.rank]);
    report.compute[member.rank] -= hidden;
    report.waiting[member.rank] += hidden;
  }
}

}  // namespace

StragglerReport Judge::judge(std::span<const RankTimes> ranks) {
  StragglerReport report;
  report.steps = ranks.front().totals.steps;
  std::vector<std::string_view> order;
  std::map<std::string_view, Members> sections;
  // Pipeline stages differ outside their sections too. Alike ranks start with the same section.
  std::map<std::string_view, Members> outsides;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    const auto& [totals, own] = ranks[rank];
    report.steps = std::min(report.steps, totals.steps);
    report.compute.push_back(totals.busy);
    report.waiting.push_back(totals.waiting);
    const auto given = std::ranges::find_if(own, [](auto& s) { return s.figures.work > 0; });
    const double work = given == own.end() ? 0 : given->figures.work;
    for (const auto& [name, figures] : own) {
      if (!sections.contains(name)) order.push_back(name);
      sections[name].push_back({rank, &totals, &figures, work});
    }
    const auto first = own.empty() ? std::string_view() : std::string_view(own.front().name);
    outsides[first].push_back({rank, &totals, &totals.outside, work});
  }

  std::vector<Suspect> suspects(ranks.size());
  for (const std::string_view name : order) {
    report.sections.push_back(describe_section(name, sections[name]));
    accuse(name, sections[name], options_, suspects);
  }
  for (const auto& [first, members] : outsides) accuse(kOutside, members, options_, suspects);

  const auto worst = std::ranges::max_element(suspects, {}, &Suspect::loss);
  if (worst->loss > 0 && !worst->waits_known) {
    const auto slowest = static_cast<int>(worst - suspects.begin());
    for (const auto& [name, members] : sections) move_hidden_waits(members, slowest, report);
    for (const auto& [first, members] : outsides) move_hidden_waits(members, slowest, report);
  }

  records_.resize(ranks.size());
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    const Suspect& suspect = suspects[rank];
    Record& record = records_[rank];
    record.slow = suspect.loss > 0 ? record.slow + 1 : 0;
    record.sound = suspect.loss > 0 ? 0 : record.sound + 1;
    if (record.sound >= options_.patience) record.in_episode = false;
    if (record.slow < options_.patience) continue;
    report.slow.push_back({rank, std::string(suspect.section), suspect.ratio, record.slow,
                           !std::exchange(record.in_episode, true)});
  }
  return report;
}

}  // namespace halfstep::stragglers
