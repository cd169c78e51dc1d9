#include "zero/bucket_scheduler.h"

#include <algorithm>
#include <utility>

#include "comm/wire.h"

namespace halfstep::zero {
namespace {

// A header's flags for each parameter.
constexpr char kPresent = 1;
constexpr char kUnsent = 2;
constexpr char kAnnounced = 4;

// Stage 2 frees a bucket's gradients this many buckets later, when a GPU has usually packed them.
constexpr std::size_t kHeldBuckets = 2;

constexpr Status kInRound{.request = {.kind = Request::Kind::backward}};

}  // namespace

BucketScheduler::BucketScheduler(const ShardPlan& shard_plan, Entries entries, DeviceOps& ops,
                                 SideStream& side, double norm_type)
    : shard_plan_(shard_plan),
      side_(side),
      held_(side),
      reducer_(shard_plan, entries[0].weight.device, side, norm_type),
      tracks_(entries.size()) {
  for (const ShardGroup& shard_group : shard_plan.shard_groups) {
    const std::string flags(shard_group.parameters.size(), kPresent);
    exchanges_.emplace_back(*shard_group.ranks, Headers::encode(kInRound, flags),
                            entries[0].weight.device, ops);
  }
  std::vector<std::size_t> order;
  std::copy_if(shard_plan.options.order.rbegin(), shard_plan.options.order.rend(),
               std::back_inserter(order), [&](std::size_t i) { return !entries[i].frozen; });
  buckets_ = make_buckets(order);
}

void BucketScheduler::check(Entries entries) const {
  for (std::size_t i = 0; i < entries.size(); ++i) {
    const Member& member = shard_plan_.members[i];
    const auto& gradient = entries[i].gradient;
    if (member.shard_group < 0 || !gradient) continue;
    require<StepError>(gradient->dtype == member.gradient_dtype, "The gradient of '",
                       entries[i].name, "' is ", gradient->dtype, ", but the ranks agreed on ",
                       member.gradient_dtype, " at set-up. Set its grad_dtype or main_grad (in ",
                       "C++, gradient_dtype) before the optimizer is built.");
  }
}

std::vector<Bucket> BucketScheduler::make_buckets(Indices order) {
  reducer_.make_room(order);
  const auto dtype_of = [this](std::size_t i) { return shard_plan_.members[i].gradient_dtype; };
  const auto alone_bytes = [this](const ShardGroup& group) { return reducer_.alone_bytes(group); };
  return cut_into_buckets(shard_plan_, order, dtype_of, alone_bytes);
}

void BucketScheduler::changed(std::size_t parameter) {
  if (std::exchange(tracks_[parameter].ready, false)) next_parameter_ = 0;
  tracks_[parameter].unsent = true;
  tracks_[parameter].owner.reset();
}

void BucketScheduler::ready(Entries entries, std::size_t parameter, std::shared_ptr<void> owner,
                            int threads) {
  const Member& member = shard_plan_.members[parameter];
  if (member.shard_group < 0) return;
  side_.follow_caller();  // Each gradient of a bucket may have been made on another stream.
  Track& track = tracks_[parameter];
  track.unsent = true;
  track.owner = std::move(owner);
  // A gradient of another dtype is not sent; the step raises that error on all ranks.
  track.ready = entries[parameter].gradient.value().dtype == member.gradient_dtype;
  if (!std::exchange(track.announced, true)) arrivals_.push_back(parameter);
  if (!std::exchange(in_round_, true)) {
    for (HeaderExchange& exchange : exchanges_) exchange.post_usual(timeout_);
  }
  advance(entries, false, threads);
  reducer_.poll();
  reducer_.relay_arrived(threads);
}

void BucketScheduler::advance(Entries entries, bool to_end, int threads) {
  while (next_bucket_ < buckets_.size()) {
    const auto& parameters = buckets_[next_bucket_].parameters;
    while (next_parameter_ < parameters.size() && tracks_[parameters[next_parameter_]].ready) {
      ++next_parameter_;
    }
    if (next_parameter_ < parameters.size() && !to_end) return;
    next_parameter_ = 0;
    send(entries, buckets_[next_bucket_++], true, threads);
  }
}

std::vector<std::size_t> BucketScheduler::end_round(Entries entries, Indices missing, int threads) {
  if (!in_round_) return {};
  advance(entries, true, threads);
  reducer_.relay_all(timeout_, threads);
  held_.release();
  in_round_ = false;
  next_bucket_ = 0;
  for (Track& track : tracks_) {
    track.ready = false;
    track.owner.reset();
  }

  std::vector<std::vector<std::size_t>> places(exchanges_.size());
  for (const std::size_t parameter : missing) {
    const int shard_group = shard_plan_.members.at(parameter).shard_group;
    if (shard_group >= 0)
      places[shard_group].push_back(shard_plan_.shard_groups[shard_group].place_of(parameter));
  }
  for (std::size_t c = 0; c < places.size(); ++c) {
    if (places[c].empty()) {
      exchanges_[c].post_usual(timeout_);
      continue;
    }
    std::string own(shard_plan_.shard_groups[c].parameters.size(), kPresent);
    for (const std::size_t place : places[c]) own[place] = 0;
    exchanges_[c].post(Headers::encode(kInRound, own));
  }
  // Stage 2 is to free its gradients before the next forward.
  if (shard_plan_.options.stage == 2) reducer_.return_borrowed(timeout_, threads);
  std::vector<std::size_t> absent;
  for (std::size_t c = 0; c < places.size(); ++c) {
    if (places[c].empty() || !exchanges_[c].arrived(timeout_)) continue;
    const Headers headers = exchanges_[c].collect();
    for (const std::size_t place : places[c]) {
      if (!is_present(headers, place))
        absent.push_back(shard_plan_.shard_groups[c].parameters[place]);
    }
  }
  return absent;
}

void BucketScheduler::send(Entries entries, const Bucket& bucket, bool in_round, int threads) {
  const bool keeps = shard_plan_.options.stage == 1;
  std::vector<Operand> gradients;
  std::vector<StridedLayout> layouts;
  std::vector<std::shared_ptr<void>> owners;
  for (const std::size_t parameter : bucket.parameters) {
    const Entry& entry = entries[parameter];
    Track& track = tracks_[parameter];
    const bool goes = entry.gradient && (in_round ? track.ready : keeps || track.unsent);
    gradients.push_back(goes ? operand_of(*entry.gradient, entry.order, entry.name, layouts)
                             : Operand{});
    if (goes) owners.push_back(track.owner);
    track.owner.reset();
    track.ready = false;
    track.sets_differ = true;
    ++track.sends;
    if (keeps) {
      track.unsent = !goes;
      track.contributed = goes;
    } else if (goes) {
      track.unsent = false;
      track.contributed = true;
      sent_.push_back(parameter);
    }
  }
  Marker packed =
      reducer_.send(bucket, gradients, std::move(layouts), owners.empty() ? nullptr : owners[0],
                    in_round_ ? &timeout_ : nullptr, threads);
  held_.hold(std::move(packed), std::move(owners));
  if (!keeps) held_.release(kHeldBuckets);
}

std::string BucketScheduler::flags(Entries entries, const ShardGroup& shard_group) const {
  std::string bytes;
  const bool keeps = shard_plan_.options.stage == 1;
  for (const std::size_t parameter : shard_group.parameters) {
    const Track& track = tracks_[parameter];
    const bool exists = entries[parameter].gradient.has_value();
    const bool present = exists || (!keeps && track.contributed);
    // At stage 1 a gradient that was cleared must leave the mean again.
    const bool unsent = exists ? track.unsent : keeps && track.contributed;
    bytes += static_cast<char>((present ? kPresent : 0) | (unsent ? kUnsent : 0) |
                               (track.announced ? kAnnounced : 0));
  }
  return bytes;
}

std::vector<Headers> BucketScheduler::meet(Entries entries,
                                           std::span<const std::optional<Status>> own,
                                           int threads) {
  end_round(entries, {}, threads);
  std::vector<Headers> headers(own.size());
  std::vector<std::optional<Status>> open(own.begin(), own.end());
  const auto post = [&] {
    for (std::size_t c = 0; c < open.size(); ++c) {
      if (const auto& status = open[c]) {
        exchanges_[c].post(Headers::encode(*status, flags(entries, shard_plan_.shard_groups[c])));
      }
    }
  };
  while (std::ranges::any_of(open, [](const auto& status) { return status.has_value(); })) {
    post();
    reducer_.finish(threads);
    for (std::size_t c = 0; c < open.size(); ++c) {
      if (!open[c]) continue;
      headers[c] = exchanges_[c].collect();
      if (std::ranges::count(headers[c].statuses(), kInRound.request, &Status::request) == 0) {
        open[c].reset();
      }
    }
    for (const Bucket& bucket : buckets_) {
      if (open[bucket.shard_group]) send(entries, bucket, true, threads);
    }
    reducer_.relay_all(timeout_, threads);
    post();  // The round's second header.
  }
  return headers;
}

bool BucketScheduler::is_present(const Headers& headers, std::size_t place) {
  return headers.count(place, kPresent) > 0;
}

std::vector<std::size_t> BucketScheduler::complete(Entries entries, int shard_group,
                                                   const Headers& headers, Indices places,
                                                   Indices resent, int threads) {
  std::vector<std::size_t> present;
  std::vector<std::size_t> late;
  for (const std::size_t place : places) {
    if (!is_present(headers, place)) continue;
    const std::size_t parameter =
        present.emplace_back(shard_plan_.shard_groups[shard_group].parameters[place]);
    if (headers.count(place, kUnsent) > 0 || std::ranges::binary_search(resent, parameter)) {
      late.push_back(parameter);
    }
  }
  side_.follow_caller();  // These gradients were not announced, or have changed since.
  for (const Bucket& bucket : make_buckets(late)) send(entries, bucket, false, threads);
  reducer_.finish(threads);
  std::vector<std::size_t> apart;
  for (const std::size_t parameter : present) {
    if (std::exchange(tracks_[parameter].sets_differ, false)) apart.push_back(parameter);
  }
  if (shard_plan_.shard_groups[shard_group].sets() > 1)
    reducer_.average_sets(shard_group, apart, threads);
  side_.make_caller_wait(side_.mark());
  held_.release();
  return present;
}

void BucketScheduler::end_meeting(int index, const Headers& headers) {
  const ShardGroup& shard_group = shard_plan_.shard_groups[index];
  // Nothing reports changes to a gradient that no round announced, so treat it as unsent.
  for (const std::size_t parameter : shard_group.parameters) {
    Track& track = tracks_[parameter];
    track.unsent = track.unsent || (shard_plan_.options.stage == 1 && !track.announced);
  }
  // Several shard groups share one schedule, and only the model's order is the same on all ranks.
  if (shard_group.only) learn(shard_group, headers);
}

// A gradient that comes late holds up all after it. So the schedule follows rank 0's first step,
// and again whenever other parameters have had gradients for two steps.
void BucketScheduler::learn(const ShardGroup& shard_group, const Headers& headers) {
  std::string announced;
  for (std::size_t i = 0; i < shard_group.parameters.size(); ++i) {
    announced += headers.count(i, kAnnounced) > 0 ? '1' : '0';
  }
  if (announced.find('1') == std::string::npos) return;
  const bool lasts = std::exchange(last_announced_, announced) == announced;
  if (announced == scheduled_ || !(lasts || scheduled_.empty())) return;

  Writer own;
  for (const std::size_t parameter : arrivals_)
    own.number(static_cast<i64>(shard_group.place_of(parameter)));
  const std::vector<std::string> out(shard_group.ranks->size(),
                                     shard_group.ranks->rank() == 0 ? own.bytes() : "");
  const std::string first = exchange_texts(*shard_group.ranks, out)[0];
  const auto on_all = [&](std::size_t i) {
    return headers.count(i, kAnnounced) == headers.ranks();
  };
  std::vector<std::size_t> order;
  for (Reader reader(first); !reader.done();) {
    const auto i = static_cast<std::size_t>(reader.number());
    if (on_all(i)) order.push_back(shard_group.parameters[i]);
  }
  for (std::size_t i = announced.size(); i-- > 0;) {
    if (announced[i] == '1' && !on_all(i)) order.push_back(shard_group.parameters[i]);
  }
  buckets_ = make_buckets(order);
  scheduled_ = announced;
}

void BucketScheduler::edit_sent(Entries entries, std::size_t parameter,
                                std::optional<double> factor, int threads) {
  end_round(entries, {}, threads);
  if (shard_plan_.options.stage == 1 || shard_plan_.members[parameter].shard_group < 0) return;
  Track& track = tracks_[parameter];
  if (!factor) track.lost = track.contributed = false;
  if (!reducer_.filled(parameter)) return;
  if (factor) {
    reducer_.rescale(parameter, *factor);
    track.history = hash_of(cat(track.history, " ", track.sends, " ", bit_cast<u64>(*factor)));
  } else {
    reducer_.drop(parameter);
    track.history = track.sends;
  }
}

void BucketScheduler::abandon(int shard_group, int threads) {
  if (shard_plan_.options.stage == 1) return;
  reducer_.finish(threads);
  for (const std::size_t parameter : shard_plan_.shard_groups[shard_group].parameters) {
    Track& track = tracks_[parameter];
    track.lost = track.lost || track.contributed;
    track.contributed = false;
    track.history = 0;
    reducer_.drop(parameter);
  }
}

void BucketScheduler::finish(int threads) {
  for (HeaderExchange& exchange : exchanges_) exchange.finish();
  reducer_.cancel_untagged_hop();  // Ranks may destroy their optimizers at different times.
  reducer_.finish(threads);
}

void BucketScheduler::reset(int threads) {
  reducer_.reset(threads);
  std::ranges::fill(tracks_, Track{});
  next_parameter_ = 0;
  arrivals_.clear();
  timeout_.end_step();
}

SentGradient BucketScheduler::sent(std::size_t parameter) const {
  const Track& track = tracks_[parameter];
  return {track.history, shard_plan_.options.stage == 2 && track.contributed, track.lost};
}

bool BucketScheduler::holds_gradients() const {
  return shard_plan_.options.stage == 2 && std::ranges::any_of(tracks_, &Track::contributed);
}

}  // namespace halfstep::zero
