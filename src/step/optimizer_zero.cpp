// The part of the public face that is about ZeRO.
#include <halfstep/optimizer.h>

#include <utility>

#include "step/state.h"
#include "step/stepper.h"

namespace halfstep {

void Optimizer::gradient_ready(std::size_t parameter, const TensorView& gradient, int threads) {
  Parts& p = *parts_;
  threads = threads_for(threads);
  p.parameters.set_gradient(parameter, gradient);
  if (p.shards() == nullptr) return;
  const Entry& entry = p.parameters.at(parameter);
  // What cannot be packed must be refused before a bucket is half sent.
  p.shards()->rounds().changed(parameter);
  walk_in_order(gradient, entry.order, entry.name);
  p.shards()->rounds().ready(p.parameters.entries(), parameter, threads);
  p.drop_sent();
}

std::vector<std::size_t> Optimizer::end_backward(int threads,
                                                 std::span<const std::size_t> missing) {
  Parts& p = *parts_;
  ++p.edits.passes;
  if (p.shards() == nullptr) return {};
  auto absent =
      p.shards()->rounds().end_round(p.parameters.entries(), missing, threads_for(threads));
  p.drop_sent();
  return absent;
}

std::vector<std::size_t> Optimizer::take_sent_gradients() {
  std::vector<std::size_t> sent;
  // One that was set again since is not the caller's to free.
  for (const std::size_t parameter : std::exchange(parts_->sent, {})) {
    if (!parts_->parameters.at(parameter).gradient) sent.push_back(parameter);
  }
  return sent;
}

bool Optimizer::holds_gradients() const {
  return parts_->team.shards() != nullptr && parts_->team.shards()->rounds().holds_gradients();
}

void Optimizer::edit_sent_gradient(std::size_t parameter, std::optional<double> factor) {
  Parts& p = *parts_;
  if (!shard(parameter) || p.shards() == nullptr) return;
  p.shards()->rounds().edit_sent(p.parameters.entries(), parameter, factor, threads_for(0));
  p.drop_sent();
}

void Optimizer::discard_gradients() {
  for (std::size_t i = 0; i < size(); ++i) edit_sent_gradient(i, std::nullopt);
}

void Optimizer::wait(std::optional<std::size_t> parameter) {
  if (!parameter) return parts_->wait();
  if (shard(*parameter) && parts_->shards() != nullptr) {
    parts_->shards()->gatherer().wait(*parameter);
  }
}

std::optional<Range> Optimizer::shard(std::size_t parameter) const {
  return parts_->parameters.at(parameter).shard;
}

std::vector<Shard> Optimizer::owners(std::size_t parameter) const {
  std::vector<Shard> found;
  if (!shard(parameter)) return found;
  parts_->check_layout();
  const zero::Sharing& sharing = parts_->shards()->sharing();
  const zero::Member& member = sharing.members[parameter];
  const zero::Circle& circle = sharing.circles[member.circle];
  for (int set = 0; set < circle.sets(); ++set) {
    for (const auto& [position, range] : member.shares) {
      found.push_back({circle.ranks_in_group[set * circle.set_size + position], range});
    }
  }
  return found;
}

std::optional<std::uint64_t> Optimizer::shard_signature() const {
  if (parts_->team.shards() == nullptr) return std::nullopt;
  parts_->check_layout();
  return parts_->shards()->sharing().signature(parts_->parameters.entries());
}

std::vector<std::int64_t> Optimizer::state_strides(std::size_t parameter) const {
  const Entry& entry = parts_->parameters.at(parameter);
  return dense_strides(entry.weight.shape, entry.order);
}

std::optional<ParameterState> Optimizer::whole_state(std::size_t parameter) {
  const Entry& entry = parts_->parameters.at(parameter);
  if (!entry.shard) return entry.state;
  parts_->check_layout();
  zero::Shards& shards = *parts_->shards();
  if (!shards.on_all_ranks(parameter, entry.state.has_value())) return std::nullopt;
  std::ignore = parts_->backend->loss_scale();  // Puts the stream behind the back end's work.
  ParameterState whole = entry.state.value();
  whole.gradient.reset();
  for (Tensor& moment : whole.moments) moment = whole_of(shards, entry, parameter, moment);
  for (Tensor& scales : whole.scales)
    scales = whole_of(shards, entry, parameter, scales, math::kGroup);
  if (whole.master) whole.master = whole_of(shards, entry, parameter, *whole.master);
  return whole;
}

}  // namespace halfstep
