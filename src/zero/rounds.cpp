#include "zero/rounds.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "backend/cpu/host_memory.h"
#include "comm/wire.h"
#include "core/cursor.h"

namespace halfstep::zero {
namespace {

// A header is one byte of these two,
constexpr char kInRound = 1;
constexpr char kFailed = 2;
// and then one of these three for each parameter.
constexpr char kPresent = 1;
constexpr char kUnsent = 2;
constexpr char kAnnounced = 4;

void check_dtypes(const Sharing& sharing, Entries entries) {
  for (std::size_t i = 0; i < entries.size(); ++i) {
    const Member& member = sharing.members[i];
    const auto& gradient = entries[i].gradient;
    if (member.circle < 0 || !gradient) continue;
    require<StepError>(gradient->dtype == member.gradient_dtype, "The gradient of '",
                       entries[i].name, "' is ", gradient->dtype, ", but the ranks agreed on ",
                       member.gradient_dtype, " at set-up. Set its grad_dtype or main_grad (in ",
                       "C++, gradient_dtype) before the optimizer is built.");
  }
}

}  // namespace

Rounds::Rounds(const Sharing& sharing, Entries entries, Tools& tools)
    : sharing_(sharing),
      tools_(tools),
      reducer_(sharing, entries[0].weight.device, tools),
      tracks_(entries.size()) {
  for (const Circle& circle : sharing.circles) {
    Talk& talk = talks_.emplace_back();
    talk.slot_bytes = 1 + circle.parameters.size();
    const std::vector<char> slots(talk.slot_bytes * circle.ranks->size(), kInRound);
    // On a GPU where possible, since an engine for GPUs takes host memory only by waiting.
    const Device device = entries[0].weight.device;
    if (circle.ranks->reaches(device)) talk.device = device;
    for (auto* memory : {&talk.in_round, &talk.at_step}) {
      *memory = talk.device == device ? tools.allocate(slots.size())
                                      : cpu::allocate_host(slots.size(), Paging::on_write, 0);
    }
    if (talk.device == device) tools.upload(talk.in_round.get(), slots.data(), slots.size());
    if (talk.device != device) std::memcpy(talk.in_round.get(), slots.data(), slots.size());
  }
  std::vector<std::size_t> order;
  std::copy_if(sharing.options.order.rbegin(), sharing.options.order.rend(),
               std::back_inserter(order), [&](std::size_t i) { return !entries[i].frozen; });
  schedule(order);
}

void Rounds::schedule(std::span<const std::size_t> order) {
  reducer_.make_room(order);
  const auto dtype_of = [this](std::size_t i) { return sharing_.members[i].gradient_dtype; };
  buckets_ = cut_into_buckets(sharing_, order, dtype_of, sharing_.options.bucket_bytes);
}

void Rounds::say(int circle, const std::shared_ptr<void>& slots) {
  Talk& talk = talks_[circle];
  if (talk.parcel) talk.parcel->finish();
  talk.parcel =
      std::make_unique<Parcel>(*sharing_.circles[circle].ranks, talk.device, tools_, slots);
  talk.parcel->all_gather(slots.get(), talk.slot_bytes);
}

void Rounds::changed(std::size_t parameter) {
  if (std::exchange(tracks_[parameter].ready, false)) next_parameter_ = 0;
  tracks_[parameter].unsent = true;
}

void Rounds::ready(Entries entries, std::size_t parameter, int threads) {
  const Member& member = sharing_.members[parameter];
  if (member.circle < 0) return;
  Track& track = tracks_[parameter];
  track.unsent = true;
  // Another dtype is an error of the step, which all ranks hear of.
  track.ready = entries[parameter].gradient.value().dtype == member.gradient_dtype;
  if (!std::exchange(track.announced, true)) arrivals_.push_back(parameter);
  tools_.join();  // The bucket may be packed on another stream than this gradient was made on.
  if (!std::exchange(in_round_, true)) {
    for (int c = 0; c < std::ssize(talks_); ++c) say(c, talks_[c].in_round);
  }
  advance(entries, false, threads);
  reducer_.poll();
}

void Rounds::advance(Entries entries, bool to_end, int threads) {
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

void Rounds::end_round(Entries entries, int threads) {
  if (!in_round_) return;
  advance(entries, true, threads);
  in_round_ = false;
  next_bucket_ = 0;
  for (Track& track : tracks_) track.ready = false;
}

void Rounds::send(Entries entries, const Bucket& bucket, bool in_round, int threads) {
  const bool keeps = sharing_.options.stage == 1;
  std::vector<Operand> gradients;
  std::vector<Walk> walks;
  for (const std::size_t parameter : bucket.parameters) {
    const Entry& entry = entries[parameter];
    Track& track = tracks_[parameter];
    const bool goes = entry.gradient && (in_round ? track.ready : keeps || track.unsent);
    gradients.push_back(goes ? operand_of(*entry.gradient, entry.order, entry.name, walks)
                             : Operand{});
    track.ready = false;
    if (keeps) {
      // Of a gradient that no round announced, nobody will say when it changes.
      if (in_round) track.unsent = !goes;
      track.contributed = goes;
    } else if (goes) {
      track.unsent = false;
      track.contributed = true;
      sent_.push_back(parameter);
    }
  }
  talks_[bucket.circle].sets_differ = true;
  reducer_.send(bucket, gradients, std::move(walks), threads);
}

std::string Rounds::header(Entries entries, const Circle& circle, bool failed) const {
  std::string bytes(1, failed ? kFailed : 0);
  const bool keeps = sharing_.options.stage == 1;
  for (const std::size_t parameter : circle.parameters) {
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

std::vector<Rounds::Tally> Rounds::meet(Entries entries, bool failed, int threads) {
  std::vector<Tally> tallies(talks_.size());
  std::vector<bool> open(talks_.size(), true);
  while (std::ranges::count(open, true) > 0) {
    for (int c = 0; c < std::ssize(talks_); ++c) {
      if (!open[c]) continue;
      const Talk& talk = talks_[c];
      const std::string own = header(entries, sharing_.circles[c], failed);
      char* slot =
          at_offset<char>(talk.at_step.get(), own.size() * sharing_.circles[c].ranks->rank());
      if (talk.device.type == DeviceType::cpu) own.copy(slot, own.size());
      if (talk.device.type != DeviceType::cpu) tools_.upload(slot, own.data(), own.size());
      say(c, talk.at_step);
    }
    reducer_.finish(threads);
    for (int c = 0; c < std::ssize(talks_); ++c) {
      if (!open[c]) continue;
      const Talk& talk = talks_[c];
      talk.parcel->finish();
      std::string slots(talk.slot_bytes * sharing_.circles[c].ranks->size(), 0);
      if (talk.device.type == DeviceType::cpu) {
        std::memcpy(slots.data(), talk.at_step.get(), slots.size());
      } else {
        tools_.download(slots.data(), talk.at_step.get(), slots.size());
      }
      Tally& tally =
          tallies[c] = {std::string(talk.slot_bytes, 0), slots.substr(0, talk.slot_bytes)};
      for (std::size_t start = 0; start < slots.size(); start += talk.slot_bytes) {
        for (std::size_t i = 0; i < talk.slot_bytes; ++i) {
          tally.any[i] = static_cast<char>(tally.any[i] | slots[start + i]);
          tally.all[i] = static_cast<char>(tally.all[i] & slots[start + i]);
        }
      }
      open[c] = (tally.any[0] & kInRound) != 0;
    }
    for (const Bucket& bucket : buckets_) {
      if (open[bucket.circle]) send(entries, bucket, true, threads);
    }
  }
  return tallies;
}

std::vector<std::size_t> Rounds::settle(Entries entries, int threads,
                                        std::optional<Failure>& failure) {
  try {
    if (!failure) check_dtypes(sharing_, entries);
  } catch (const StepError& error) {
    failure.emplace(error);
  }
  end_round(entries, threads);
  const auto tallies = meet(entries, failure.has_value(), threads);

  std::vector<std::size_t> all_present;
  for (int c = 0; c < std::ssize(talks_); ++c) {
    const Circle& circle = sharing_.circles[c];
    const std::string& any = tallies[c].any;
    if ((any[0] & kFailed) != 0) continue;  // The step's own collective will tell of it.
    std::vector<std::size_t> present;
    std::vector<std::size_t> late;
    for (std::size_t i = 0; i < circle.parameters.size(); ++i) {
      if ((any[i + 1] & kPresent) == 0) continue;
      present.push_back(circle.parameters[i]);
      if ((any[i + 1] & kUnsent) != 0) late.push_back(circle.parameters[i]);
    }
    reducer_.make_room(late);
    const auto dtype_of = [this](std::size_t i) { return sharing_.members[i].gradient_dtype; };
    for (const Bucket& bucket :
         cut_into_buckets(sharing_, late, dtype_of, sharing_.options.bucket_bytes)) {
      send(entries, bucket, false, threads);
    }
    reducer_.finish(threads);
    if (std::exchange(talks_[c].sets_differ, false) && circle.sets() > 1) {
      reducer_.average_sets(c, present, threads);
    }
    // Circles share one schedule, whose order only the model's own can keep alike on all ranks.
    if (circle.only) learn(circle, tallies[c]);
    all_present.insert(all_present.end(), present.begin(), present.end());
  }
  return all_present;
}

// A gradient that comes late holds up all after it. So the schedule follows rank 0's first step,
// and again whenever other parameters have had gradients for two steps.
void Rounds::learn(const Circle& circle, const Tally& tally) {
  std::string announced;
  for (const char byte : tally.any.substr(1)) announced += (byte & kAnnounced) != 0 ? '1' : '0';
  if (announced.find('1') == std::string::npos) return;
  const bool lasts = std::exchange(last_announced_, announced) == announced;
  if (announced == scheduled_ || !(lasts || scheduled_.empty())) return;

  Writer own;
  for (const std::size_t parameter : arrivals_) {
    own.number(std::ranges::lower_bound(circle.parameters, parameter) - circle.parameters.begin());
  }
  const std::vector<std::string> out(circle.ranks->size(),
                                     circle.ranks->rank() == 0 ? own.bytes() : "");
  const std::string first = exchange_texts(*circle.ranks, out)[0];
  const auto on_all = [&](std::size_t i) { return (tally.all.at(i + 1) & kAnnounced) != 0; };
  std::vector<std::size_t> order;
  for (Reader reader(first); !reader.done();) {
    const auto i = static_cast<std::size_t>(reader.number());
    if (on_all(i)) order.push_back(circle.parameters[i]);
  }
  for (std::size_t i = announced.size(); i-- > 0;) {
    if (announced[i] == '1' && !on_all(i)) order.push_back(circle.parameters[i]);
  }
  schedule(order);
  scheduled_ = announced;
}

void Rounds::finish(int threads) {
  for (const Talk& talk : talks_) {
    if (talk.parcel) talk.parcel->finish();
  }
  reducer_.finish(threads);
}

void Rounds::reset(int threads) {
  reducer_.reset(threads);
  std::ranges::fill(tracks_, Track{});
  next_parameter_ = 0;
  arrivals_.clear();
}

bool Rounds::holds_gradients() const {
  return sharing_.options.stage == 2 && std::ranges::any_of(tracks_, &Track::contributed);
}

}  // namespace halfstep::zero
