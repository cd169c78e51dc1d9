#include "step/team.h"

#include <algorithm>

#include "comm/collectives.h"
#include "step/formats.h"
#include "step/options.h"

namespace halfstep {
namespace {

std::string traits_of(const Entry& entry, const Hyperparameters& h, const Options& options) {
  return cat(
      entry.weight.dtype, " with lr, betas, eps and weight_decay ", h.lr, ", ", h.beta1, ", ",
      h.beta2, ", ", h.eps, ", ", h.weight_decay, h.maximize ? " and maximize" : "",
      h.amsgrad ? " and amsgrad" : "", h.coupled_decay ? ", coupled" : "",
      h.momentum != 0 ? cat(", momentum ", h.momentum, " and dampening ", h.dampening) : "",
      h.nesterov ? " and nesterov" : "",
      entry.format.moments != Moments::fp32 ? cat(", ", entry.format.moments, " moments") : "",
      entry.format.master_weights ? "" : ", no master",
      options.clip_per_group ? cat(", clipped in group ", entry.group) : "");
}

/// All that must be equal for ranks to decide alike, as texts such as "norm_type 2".
std::string settings_of(const Options& options, const Parameters& parameters,
                        const LossScaling& scaling, const Zero& zero) {
  const auto or_none = [](const auto& value) { return value ? cat(*value) : "None"; };
  Writer list;
  list.text(cat("the rule ", options.rule));
  list.text(cat("max_grad_norm ", or_none(options.max_grad_norm)));
  list.text(cat("norm_type ", options.norm_type));
  list.text(cat("clip_per_group ", options.clip_per_group));
  list.text(cat("max_skipped_steps ", or_none(options.max_skipped_steps)));
  const auto& guard = options.skip_spikes;
  list.text(guard ? cat("skip_spikes with ", guard->sigmas, " sigmas, min_ratio ", guard->min_ratio,
                        ", window ", guard->window, ", armed_after ", guard->armed_after,
                        " and patience ", guard->patience)
                  : "no skip_spikes");
  list.text(cat("seed ", options.seed));
  list.text(cat("offload ", options.offload));
  list.text(cat("zero ", zero.stage));
  if (zero.stage > 0) {
    list.text(cat("group_size ", or_none(zero.group_size)));
    list.text(cat("overlap_gather ", zero.overlap_gather));
    list.text(cat("reduce_scatter ", zero.reduce_scatter));
    list.text(cat("bucket_bytes ", zero.bucket_bytes));
  }
  list.text(cat("loss_scale ", scaling.describe()));
  list.text(cat(parameters.group_names().size(), " parameter groups (a group may be empty)"));
  for (const auto& name : parameters.group_names()) list.text(cat("a group named '", name, "'"));
  return list.bytes();
}

void check_settings(Communicator& group, const std::string& own) {
  const auto difference = first_difference(group, own);
  if (!difference) return;
  throw ArgumentError(cat("All ranks need the same options, but rank 0 has ", difference->first,
                          " and rank ", difference->rank, " has ", difference->other, "."));
}

/// An engine may send host and GPU memory by different ways, which would never meet.
class ThroughHost final : public Communicator {
 public:
  explicit ThroughHost(std::shared_ptr<Communicator> inner) : inner_(std::move(inner)) {}
  [[nodiscard]] int rank() const override { return inner_->rank(); }
  [[nodiscard]] int size() const override { return inner_->size(); }
  void all_gather(const Slots& slots) override { inner_->all_gather(slots); }
  void all_to_all(const Pieces& pieces) override { inner_->all_to_all(pieces); }

 private:
  std::shared_ptr<Communicator> inner_;
};

}  // namespace

Team::Team(const Parallel& given, std::vector<Placement> placements, const Parameters& parameters,
           const Options& options, LossScaling& scaling, void* stream) {
  Parallel parallel = given;
  const Zero& zero = parallel.zero;
  const bool data_assumed = zero.stage > 0 && !parallel.data;
  if (data_assumed) parallel.data = parallel.group;
  if (parallel.group) group_ = parallel.group;
  const auto entries = parameters.entries();
  std::vector<Holding> holdings;
  together(*group_, [&] {
    require(placements.empty() || placements.size() == entries.size(), "There are ",
            placements.size(), " placements for ", entries.size(), " parameters.");
    validate(zero);
    const int data_size = parallel.data ? parallel.data->size() : 1;
    require(zero.stage == 0 || data_size % zero.group_size.value_or(1) == 0, "group_size ",
            zero.group_size.value_or(1), " does not divide the ", data_size,
            " ranks of the data group.");
    placements.resize(entries.size());
    for (std::size_t i = 0; i < entries.size(); ++i) {
      if (placements[i].name.empty()) placements[i].name = entries[i].name;
      require(
          !(placements[i].duplicate && is_lean(entries[i])), "'", entries[i].name,
          "' is marked as a copy of a weight that may have another name, and so would be rounded ",
          "differently. Give both one name with place() in place of the mark, or keep them exact.");
      if (placements[i].instance_guessed) guessed_.push_back(i);
      holdings.push_back(
          {placements[i], &entries[i].weight,
           traits_of(entries[i], parameters.hyperparameters(entries[i].group), options)});
    }
    averager_ = Averager(parallel, parameters, placements);
    require(!averager_.active() || !alone(), "The parallel group has one rank, but must have all ",
            "ranks of the data groups.");
  });

  struct Kind {
    bool any_float16;
    DeviceType device;
  };
  const Kind own{parameters.any_float16(), parameters.device().type};
  const auto kinds = gather_values(*group_, own);
  if (std::ranges::any_of(kinds, &Kind::any_float16)) scaling.notice_float16();
  if (std::ranges::count(kinds, own.device, &Kind::device) != std::ssize(kinds)) {
    group_ = std::make_shared<ThroughHost>(group_);
  }
  check_settings(*group_, settings_of(options, parameters, scaling, zero));
  layout_.emplace(*group_, holdings);
  const char* advice = data_assumed ? " With zero and a split model, say which ranks hold the "
                                      "same parts: Parallel(data=group)."
                                    : "";
  together(*group_, [&] { averager_.check(parameters, placements, advice); });
  placements_ = std::move(placements);
  if (zero.stage > 0) shard(zero, parameters, options, stream);
  together(*group_, [&] {
    for (std::size_t i = 0; i < entries.size(); ++i) {
      require(!entries[i].state || entries[i].shard == shard_of(i), "The state of '",
              entries[i].name, "' is not cut as ZeRO would now cut it. Add parameters only at the ",
              "end, or build a new optimizer and load the whole state into it.");
    }
  });
}

void Team::shard(const Zero& zero, const Parameters& parameters, const Options& options,
                 void* stream) {
  const auto entries = parameters.entries();
  std::vector<bool> owned(entries.size());
  for (std::size_t i = 0; i < owned.size(); ++i) owned[i] = layout_.value().owns(i);
  zero::Sharing sharing(*group_, zero, averager_.take_pools(), entries, owned,
                        is_external(options.rule));
  together(*group_, [&] {
    if (sharing.circles.empty()) return;
    shards_ =
        std::make_unique<zero::Shards>(std::move(sharing), entries, options.allocator, stream);
  });
}

std::vector<const Pool*> Team::pools() const {
  std::vector<const Pool*> found;
  for (const Pool& pool : averager_.pools()) found.push_back(&pool);
  if (!shards_) return found;
  for (const Pool& pool : shards_->sharing().circles) found.push_back(&pool);
  return found;
}

std::optional<Range> Team::shard_of(std::size_t parameter) const {
  if (!shards_) return std::nullopt;
  const zero::Member& member = shards_->sharing().members[parameter];
  return member.circle < 0 ? std::nullopt : std::optional(member.own);
}

void Team::assign(Parameters& parameters) const {
  for (std::size_t i = 0; i < parameters.entries().size(); ++i) {
    const auto shard = shard_of(i);
    const bool counted =
        shard ? shards_->sharing().members[i].counted : !layout_ || layout_->owns(i);
    parameters.set_role(i, counted, shard);
    if (layout_) parameters.set_key(i, placements_[i].name);
  }
}

}  // namespace halfstep
