#include "step/gradient_exchange.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <utility>

#include "comm/collectives.h"
#include "comm/wire.h"
#include "step/norms.h"
#include "step/plan.h"

namespace halfstep {
namespace {

using Kind = Request::Kind;

std::vector<std::size_t> all_places(const DataGroup& data_group) {
  std::vector<std::size_t> places(data_group.parameters.size());
  std::iota(places.begin(), places.end(), 0);
  return places;
}

bool is_step(const Status& status) { return status.request.kind == Kind::step; }

bool asks_for_elements(const Status& status) {
  return status.request.kind == Kind::read || status.request.kind == Kind::edit;
}

bool is_question(const Status& status) {
  return status.request.kind == Kind::norms || asks_for_elements(status);
}

bool have_same_edits(const std::vector<Status>& ranks) {
  return std::ranges::count(ranks, ranks[0].edits, &Status::edits) == std::ssize(ranks);
}

/// Ranks that have all discarded their gradients alike have begun to count anew.
bool has_fewer_passes(const Status& own, const std::vector<Status>& ranks) {
  const bool is_anew = std::ranges::all_of(ranks, [&](const Status& rank) {
    return rank.new_passes.discards == own.new_passes.discards;
  });
  const auto count = is_anew ? &NewPasses::since_discard : &NewPasses::all;
  return std::ranges::any_of(
      ranks, [&](const Status& rank) { return rank.new_passes.*count > own.new_passes.*count; });
}

/// Why these ranks' queries cannot be answered. Empty if they can.
std::string objection_to(const std::vector<Status>& ranks) {
  if (std::ranges::none_of(ranks, is_question)) return "";
  if (const auto failed = std::ranges::find(ranks, 1U, &Status::failed); failed != ranks.end()) {
    return cat("The mean gradient is not known, since rank ", failed - ranks.begin(),
               " of the data group cannot hand in its own.");
  }
  u32 most_passes = 0;
  for (const Status& rank : ranks)
    most_passes = larger(most_passes, is_step(rank) ? rank.passes : 0);
  const auto edits = [](const Status& rank) { return rank.request.kind == Kind::edit; };
  const auto edits_another = [&](const Status& rank) { return rank.request != ranks[0].request; };
  const bool stuck = std::ranges::all_of(ranks, edits) ? std::ranges::any_of(ranks, edits_another)
                                                       : std::ranges::any_of(ranks, is_step);
  if (stuck && std::ranges::any_of(ranks, edits)) {
    return "One rank edits elements of a gradient that halfstep averages, and another does not. "
           "Make the same edits on all ranks, in one order. To change one rank's own gradient, use "
           "a hook on the parameter.";
  }
  const bool any_pass = std::ranges::any_of(ranks, &Status::passes);
  for (const Status& rank : ranks) {
    const bool is_late = any_pass && rank.new_passes.is_leftover != 0;
    if (!is_question(rank) || (rank.passes >= most_passes && !is_late)) continue;
    return "One rank reads a gradient that halfstep averages, but another has run a further "
           "backward pass since. Read it on all ranks, or after the last pass.";
  }
  return "";
}

/// Why the mean of these gradients would be wrong. Empty if it is right.
std::string objection_to(const std::vector<Contribution>& ranks, const std::string& name) {
  if (std::ranges::none_of(ranks, &Contribution::present)) return "";
  const auto refusal = [&](std::string_view cause, std::string_view advice) {
    return cat("The gradient of '", name, "' ", cause, " Call zero_grad() on all ranks and go on. ",
               advice);
  };
  for (const Contribution& rank : ranks) {
    if (rank.dependence.read_early) {
      return refusal("was read on one rank when another had run a further backward pass.",
                     "Read it after the same passes on all ranks, or after the last pass.");
    }
    if (rank.dependence.edits != ranks[0].dependence.edits) {
      return refusal(
          "was computed from the ranks' mean, but not alike on all of them: one has read, edited, "
          "assigned, cleared or weighted it alone.",
          "Run the same gradient code on all ranks. To weight a rank, multiply its loss.");
    }
    if (rank.sent.lost || rank.sent.history != ranks[0].sent.history) {
      return refusal(
          "was cleared or scaled on some ranks only, or after different backward passes. ZeRO "
          "stage 2, or a read of the mean, had already mixed it with the other ranks'.",
          "To drop a batch on one rank, clear it before any read, and at stage 2 run its backward "
          "under opt.no_sync().");
    }
  }
  return "";
}

/// The factor of the mean gradient. Empty if each rank must first multiply its own gradient.
std::optional<double> factor_of_mean(std::vector<Contribution> ranks, const std::string& name) {
  if (std::ranges::none_of(ranks, &Contribution::present)) return 1;
  const std::string objection = objection_to(ranks, name);
  require<StepError>(objection.empty(), objection);
  const bool asked = std::ranges::any_of(ranks, &Contribution::asked);
  std::erase_if(ranks, [](const Contribution& rank) { return !rank.present; });
  const auto differs = [&](const Contribution& rank) {
    return bit_cast<u64>(rank.factor) != bit_cast<u64>(ranks[0].factor);
  };
  const auto other = std::ranges::find_if(ranks, differs);
  if (other == ranks.end()) return ranks[0].factor;
  const auto is_sent = [](const Contribution& rank) { return rank.sent.exists; };
  require<StepError>(!asked && std::ranges::none_of(ranks, is_sent), "The gradient of '", name,
                     "' was multiplied by ", ranks[0].factor, " on one rank and by ", other->factor,
                     " on another, after it was averaged. ",
                     "Clip and divide alike on all ranks. To weight a rank, multiply its loss.");
  return std::nullopt;
}

}  // namespace

GradientExchange::GradientExchange(const ParallelContext& parallel, const SyncScope& scope,
                                   GradientEdits& edits, std::optional<Failure>& failure)
    : parallel_(parallel),
      sync_(parallel.last_sync()),
      scope_(scope),
      edits_(edits),
      failure_(failure),
      data_groups_(sync_.data_groups()),
      factors_(edits.factors) {
  if (!data_groups_.empty()) factors_.resize(scope.parameters.entries().size(), 1);
  try {
    if (!failure) sync_.check(scope.parameters.entries());
  } catch (const StepError& error) {
    failure.emplace(error);
  }
}

GradientExchange::~GradientExchange() {
  parallel_.sync().end_exchange(scope_.parameters, is_for_step_);
}

u64 GradientExchange::hash_of_edits(const DataGroup& data_group) const {
  Writer edits;
  for (const std::size_t parameter : data_group.parameters) {
    edits.number(bit_cast<i64>(factors_[parameter]));
    const SentGradient sent = sync_.sent(parameter);
    const MeanReads::Dependence dependence = edits_.reads.of(parameter);
    edits.number(static_cast<i64>(sent.history));
    edits.number(static_cast<i64>(dependence.edits));
    // No other rank can have this hash, so the ranks will compare their contributions.
    if (sent.lost || dependence.read_early) edits.number(data_group.ranks->rank());
  }
  return hash_of(edits.bytes());
}

Contribution GradientExchange::contribution(std::size_t parameter) const {
  const SentGradient sent = sync_.sent(parameter);
  const bool present = scope_.parameters.at(parameter).gradient || sent.exists || sent.lost;
  return {factors_[parameter], sent, edits_.reads.of(parameter), present, edits_.asked};
}

std::vector<std::size_t> GradientExchange::own_gradients(std::size_t data_group) const {
  auto parameters = data_groups_[data_group].parameters;
  std::erase_if(parameters, [&](std::size_t i) { return !contribution(i).present; });
  return parameters;
}

std::vector<Headers> GradientExchange::exchange(const Requests& requests) {
  std::vector<std::optional<Status>> own(data_groups_.size());
  NewPasses new_passes = edits_.reads.take_passes();
  for (std::size_t p = 0; p < own.size(); ++p) {
    if (const auto& request = requests[p]) {
      const bool is_leftover = !failure_ && edits_.reads.is_leftover() && !own_gradients(p).empty();
      new_passes.is_leftover = is_leftover ? 1 : 0;
      own[p] = {*request, failure_ ? 1U : 0U, edits_.passes, new_passes,
                failure_ ? 0 : hash_of_edits(data_groups_[p])};
    }
  }
  return sync_.meet(scope_, own);
}

std::string GradientExchange::objection_to_reads(std::size_t data_group,
                                                 const std::vector<Status>& ranks) {
  // An edit replaces the gradient, and with it the signs by which the step would refuse it.
  if (have_same_edits(ranks)) return "";
  std::set<std::size_t> parameters;
  for (const Status& rank : ranks) {
    if (asks_for_elements(rank))
      parameters.insert(data_groups_[data_group].parameters.at(rank.request.place));
  }
  for (const std::size_t parameter : parameters) {
    const auto all = gather_values(*data_groups_[data_group].ranks, contribution(parameter));
    std::string objection = objection_to(all, scope_.parameters.at(parameter).name);
    if (!objection.empty()) return objection;
  }
  return "";
}

std::vector<Request> GradientExchange::due(std::size_t data_group, const Headers& headers,
                                           const Request& own) {
  const auto ranks = headers.statuses();
  // Only some ranks may show a gradient that none has. Their requests for it come first and alone,
  // so that all ranks then ask for the same gradients again.
  std::vector<Request> requests;
  for (const Status& rank : ranks) {
    if (asks_for_elements(rank) && !sync_.is_present(headers, rank.request.place))
      requests.push_back(rank.request);
  }
  if (std::ranges::any_of(ranks, &Status::failed)) requests.clear();

  std::string objection = requests.empty() ? objection_to(ranks) : "";
  if (objection.empty() && requests.empty()) objection = objection_to_reads(data_group, ranks);
  if (!objection.empty()) {
    edits_.reads.forget_reads();
    // Ranks outside the data-parallel group wait for this rank in the step, so do not throw yet.
    if (own.kind == Kind::step && data_groups_[data_group].ranks->size() < parallel_.group().size())
      return {};
    if (failure_) failure_->raise();
    throw StepError(objection);
  }
  if (const Status& here = ranks[data_groups_[data_group].ranks->rank()];
      is_question(here) && has_fewer_passes(here, ranks)) {
    for (const std::size_t parameter : own_gradients(data_group))
      edits_.reads.note_behind(parameter);
  }
  if (!requests.empty()) return requests;
  for (const Status& rank : ranks) {
    const Request& request = rank.request;
    const bool from_all = std::ranges::count(ranks, request, &Status::request) == std::ssize(ranks);
    const bool is_due = is_question(rank) && (request.kind != Kind::edit || from_all);
    if (is_due && std::ranges::count(requests, request) == 0) requests.push_back(request);
  }
  return requests;
}

std::vector<double> GradientExchange::measure(Indices indices, double norm_type) {
  DeviceContext::Sample sample;
  for (const std::size_t index : indices) {
    const Entry& entry = scope_.parameters.at(index);
    sample.add(gradient_of(entry, sample.layouts), entry.range(), sample.groups);
  }
  return scope_.device.norms(sample, norm_type, scope_.threads);
}

void GradientExchange::answer(std::size_t data_group, const Headers& headers,
                              const std::vector<Request>& requests, const Request& own) {
  if (requests.empty()) return;
  edits_.asked = true;
  const auto& members = data_groups_[data_group].parameters;
  auto places = all_places(data_groups_[data_group]);
  if (std::ranges::count(requests, Kind::norms, &Request::kind) == 0) {
    std::erase_if(places, [&](auto place) {
      return std::ranges::count(requests, place, &Request::place) == 0;
    });
  }
  sync_.average(scope_, data_group, headers, places, {});
  for (const Request& request : requests) {
    if (request.kind != Kind::norms && scope_.parameters.at(members.at(request.place)).stepped())
      edits_.reads.note_read(members[request.place], factors_[members[request.place]]);
    if (request != own && !sync_.sharding().is_sharded()) continue;  // The querier has the means.
    if (request.kind == Kind::norms) {
      auto norms = measure(members, request.norm_type);
      sync_.sharding().join_norms(data_group, norms, request.norm_type);
      for (std::size_t i = 0; request == own && i < members.size(); ++i) {
        if (scope_.parameters.at(members[i]).stepped()) norms_[members[i]] = norms[i];
      }
    } else if (scope_.parameters.at(members.at(request.place)).stepped()) {
      const Entry& entry = scope_.parameters.at(members[request.place]);
      Tensor mean = wide_copy_of_gradient(entry, 1, scope_);
      if (entry.shard) mean = sync_.sharding().whole_of(entry, members[request.place], mean, 1);
      if (request == own) mean_ = std::move(mean);
    }
  }
  // The next headers must describe this rank's own gradients, not the stand-ins for the means.
  scope_.stand_ins.restore(members);
}

void GradientExchange::ask(Requests requests) {
  const auto is_open = [](const auto& request) { return request != Request{}; };
  // Visit all data-parallel groups each time, since a stepping rank waits in all of them.
  while (std::ranges::any_of(requests, is_open)) {
    const auto headers = exchange(requests);
    std::exception_ptr refusal;
    for (std::size_t p = 0; p < data_groups_.size(); ++p) {
      const Request own = requests[p].value_or(Request{});
      try {
        const auto answerable = due(p, headers[p], own);
        answer(p, headers[p], answerable, own);
        if (std::ranges::count(answerable, own) > 0) requests[p] = Request{};
      } catch (const StepError&) {
        refusal = std::current_exception();
      }
    }
    if (refusal) std::rethrow_exception(refusal);
  }
}

void GradientExchange::wait_for_others() {
  const Request own{.kind = Kind::arrival};
  const auto headers = exchange(Requests(data_groups_.size(), own));
  for (std::size_t p = 0; p < data_groups_.size(); ++p)
    answer(p, headers[p], due(p, headers[p], own), own);
}

std::vector<std::optional<double>> GradientExchange::norms(double norm_type) {
  norms_.assign(scope_.parameters.entries().size(), std::nullopt);
  ask(Requests(data_groups_.size(), Request{.kind = Kind::norms, .norm_type = norm_type}));
  return std::move(norms_);
}

std::optional<Tensor> GradientExchange::mean(std::size_t parameter, bool to_edit) {
  Requests requests(data_groups_.size(), Request{});
  for (std::size_t p = 0; p < data_groups_.size(); ++p) {
    const auto& members = data_groups_[p].parameters;
    if (const auto found = std::ranges::find(members, parameter); found != members.end()) {
      requests[p] = {to_edit ? Kind::edit : Kind::read, static_cast<u32>(found - members.begin())};
    }
  }
  ask(std::move(requests));
  return std::move(mean_);
}

std::vector<std::size_t> GradientExchange::reconcile(std::size_t data_group) {
  const auto& members = data_groups_[data_group].parameters;
  Communicator& ranks = *data_groups_[data_group].ranks;
  std::vector<Contribution> all(members.size() * ranks.size());
  for (std::size_t i = 0; i < members.size(); ++i)
    all[members.size() * ranks.rank() + i] = contribution(members[i]);
  ranks.all_gather({all.data(), members.size() * sizeof(Contribution)});

  std::vector<std::size_t> resent;
  for (std::size_t i = 0; i < members.size(); ++i) {
    std::vector<Contribution> of_one;
    for (std::size_t at = i; at < all.size(); at += members.size()) of_one.push_back(all[at]);
    const auto factor = factor_of_mean(std::move(of_one), scope_.parameters.at(members[i]).name);
    factors_[members[i]] = factor.value_or(1);
    if (!factor) resent.push_back(members[i]);
  }
  if (resent.empty()) return resent;
  edits_.factors.resize(factors_.size(), 1);
  raise_on_all_ranks(ranks, [&] {
    for (const std::size_t parameter : resent) {
      const auto entry = scope_.parameters.entries().subspan(parameter, 1);
      check_writable(entry);
      scale_gradients(entry, scope_.device, std::exchange(edits_.factors[parameter], 1),
                      scope_.threads);
      sync_.gradient_changed(parameter);
    }
  });
  return resent;
}

void GradientExchange::finish(std::size_t data_group, const Headers& headers) {
  const auto ranks = headers.statuses();
  // The step's own collective will report a failure.
  if (std::ranges::any_of(ranks, &Status::failed)) return;
  try {
    const auto resent = have_same_edits(ranks) ? std::vector<std::size_t>() : reconcile(data_group);
    sync_.average(scope_, data_group, headers, all_places(data_groups_[data_group]), resent);
    sync_.close(data_group, &headers, scope_.threads);
  } catch (const StepError& error) {
    sync_.close(data_group, nullptr, scope_.threads);
    edits_.reads.forget_reads();
    failure_.emplace(error);
  }
}

std::vector<double> GradientExchange::for_step() {
  is_for_step_ = true;
  const Request step{.kind = Kind::step};
  Requests requests(data_groups_.size(), step);
  while (std::ranges::count(requests, step) > 0) {
    const auto headers = exchange(requests);
    for (std::size_t p = 0; p < data_groups_.size(); ++p) {
      if (!requests[p]) continue;
      if (std::ranges::all_of(headers[p].statuses(), is_step)) {
        requests[p].reset();
        finish(p, headers[p]);
      } else {
        answer(p, headers[p], due(p, headers[p], step), step);
      }
    }
  }
  return std::move(factors_);
}

}  // namespace halfstep
