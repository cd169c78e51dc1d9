#include "step/parallel_context.h"

#include <algorithm>
#include <utility>

#include "comm/device_link.h"
#include "comm/wire.h"
#include "layout/part.h"
#include "muon/matrix_shape.h"
#include "step/options.h"
#include "zero/async_collective.h"

namespace halfstep {
namespace {

/// The traits that a parameter's replicas must share.
std::string traits_of(const Entry& entry, const GroupInfo& group, const Options& options) {
  return cat(
      entry.weight.dtype, " with ", entry.rule->name, " and ",
      entry.rule->describe(group.hyperparameters),
      entry.rule->update.matrices ? muon::describe(group.matrices) : "",
      entry.format.moments != Moments::fp32 ? cat(", ", entry.format.moments, " moments") : "",
      entry.format.master_weights ? "" : ", no master",
      options.clip_per_group ? cat(", clipped in group ", entry.group) : "");
}

/// The settings that all ranks must share, as texts such as "norm_type 2".
std::string settings_of(const Options& options, const Parameters& parameters,
                        const LossScaling& scaling, const Zero& zero) {
  const auto or_none = [](const auto& value) { return value ? cat(*value) : "None"; };
  Writer list;
  list.text(cat("the rule ", parameters.rule()));
  list.text(cat("max_grad_norm ", or_none(options.max_grad_norm)));
  list.text(cat("norm_type ", options.norm_type));
  list.text(cat("clip_per_group ", options.clip_per_group));
  list.text(cat("max_skipped_steps ", or_none(options.max_skipped_steps)));
  const auto& guard = options.skip_spikes;
  list.text(guard ? cat("skip_spikes with ", guard->sigmas, " sigmas, min_ratio ", guard->min_ratio,
                        ", window ", guard->window, ", armed_after ", guard->armed_after,
                        " and patience ", guard->patience)
                  : "no skip_spikes");
  const auto& ema = options.ema;
  list.text(
      ema ? cat("ema with decay ", ema->decay, ", warmup ", ema->warmup, " and every ", ema->every)
          : "no ema");
  list.text(cat("seed ", options.seed));
  const auto& offload = options.offload;
  list.text(offload ? cat("offload with gradients ", offload->gradients, " and overlap ",
                          offload->overlap)
                    : "no offload");
  list.text(cat("zero ", zero.stage));
  if (zero.stage > 0) {
    list.text(cat("group_size ", or_none(zero.group_size)));
    list.text(cat("overlap_gather ", zero.overlap_gather));
    list.text(cat("reduce_scatter ", zero.reduce_scatter));
    list.text(cat("bucket_bytes ", or_none(zero.bucket_bytes)));
  }
  list.text(cat("loss_scale ", scaling.describe()));
  list.text(cat(parameters.groups().size(), " parameter groups (a group may be empty)"));
  for (const GroupInfo& group : parameters.groups()) {
    list.text(cat("a group named '", group.name, "'"));
    list.text(cat("a group with the rule ", group.rule->name));
  }
  return list.bytes();
}

void check_settings(Communicator& group, const std::string& own) {
  const auto difference = first_difference(group, own);
  if (!difference) return;
  throw ArgumentError(cat("All ranks need the same options, but rank 0 has ", difference->first,
                          " and rank ", difference->rank, " has ", difference->other, "."));
}

std::vector<DataGroup> data_groups_of(const Parallel& parallel, const Parameters& parameters,
                                      std::span<const Placement> placements) {
  std::vector<DataGroup> data_groups;
  // An empty parameter group counts too, so that all ranks have the same data-parallel groups.
  for (std::size_t g = 0; g < parameters.groups().size(); ++g) {
    const bool own = g < parallel.group_data.size() && parallel.group_data[g];
    const auto& ranks = own ? parallel.group_data[g] : parallel.data;
    if (!ranks || ranks->size() == 1) continue;
    auto data_group = std::ranges::find(data_groups, ranks, &DataGroup::ranks);
    if (data_group == data_groups.end()) data_group = data_groups.insert(data_group, {ranks, {}});
    for (std::size_t i = 0; i < placements.size(); ++i) {
      const bool in_group = static_cast<std::size_t>(parameters.at(i).group) == g;
      if (in_group && !placements[i].instance_guessed) data_group->parameters.push_back(i);
    }
  }
  return data_groups;
}

/// Collective. Throws if the ranks of a data-parallel group hold different parameters.
void check_data_groups(const std::vector<DataGroup>& data_groups, const Parameters& parameters,
                       std::span<const Placement> placements, std::string_view advice) {
  std::string problem;
  for (const DataGroup& data_group : data_groups) {
    Writer list;
    for (const std::size_t index : data_group.parameters) {
      const Entry& entry = parameters.at(index);
      const Placement& placement = placements[index];
      const u64 part = hash_of(cat(encode(part_of(placement, entry.weight)), placement.instance));
      list.text(cat("'", placement.name, "' (shape ", entry.weight.shape, ", strides ",
                    dense_strides(entry.weight.shape, entry.order), ", part ", part % 100000, ")"));
    }
    if (const auto difference = first_difference(*data_group.ranks, list.bytes())) {
      problem =
          cat("Ranks that average gradients must hold the same parts of the same parameters, ",
              "in one order, but rank 0 of a data group has ", difference->first,
              " where its rank ", difference->rank, " has ", difference->other, ".", advice);
    }
  }
  require(problem.empty(), problem);
}

// A tree broadcast: each turn doubles the number of ranks that have the values.
void broadcast_bucket(Communicator& ranks, ChunkList& list, std::size_t size, Device device,
                      DeviceOps& ops) {
  const int rank = ranks.rank();
  const auto memory = ops.allocate(size);
  const Bytes bytes{memory.get(), size};
  if (rank == 0) ops.pack(list, memory.get(), nullptr);
  for (int have = 1; have < ranks.size(); have *= 2) {
    std::vector<Bytes> to(ranks.size());
    std::vector<Bytes> from(ranks.size());
    if (rank < have && rank + have < ranks.size()) to[rank + have] = bytes;
    if (rank >= have && rank < 2 * have) from[rank - have] = bytes;
    zero::AsyncCollective collective(ranks, device, ops, memory);
    collective.exchange(std::move(to), std::move(from));
    collective.finish();
  }
  if (rank != 0) ops.unpack(list, memory.get());
  ops.finish();
  list.chunks.clear();
}

/// Collective. Sends rank 0's weights, as DDP does when it is built, except those it has `sent`.
void broadcast_group(const DataGroup& data_group, Entries entries,
                     const std::set<std::string>& sent, i64 bucket_bytes, DeviceOps& ops) {
  Communicator& ranks = *data_group.ranks;
  std::string own;
  for (const std::size_t parameter : data_group.parameters)
    own += sent.contains(entries[parameter].name) ? '0' : '1';
  const std::vector<std::string> out(ranks.size(), ranks.rank() == 0 ? own : "");
  const std::string chosen = exchange_texts(ranks, out)[0];

  for (const DType dtype : {DType::float16, DType::bfloat16, DType::float32, DType::float64}) {
    const i64 capacity = bucket_bytes / static_cast<i64>(size_of(dtype));
    ChunkList list{.threads = threads_for(0)};
    i64 filled = 0;
    const auto send = [&] {
      broadcast_bucket(ranks, list, std::exchange(filled, 0) * size_of(dtype),
                       entries[0].weight.device, ops);
    };
    for (std::size_t i = 0; i < chosen.size(); ++i) {
      const Entry& entry = entries[data_group.parameters.at(i)];
      if (chosen[i] == '0' || entry.weight.dtype != dtype) continue;
      const Operand weight = operand_of(entry.weight, entry.order, entry.name, list.layouts);
      for (i64 first = 0; first < entry.weight.elements();) {
        const i64 count = std::min(entry.weight.elements() - first, capacity - filled);
        add_chunks(list.chunks, {weight, first, count, filled});
        first += count;
        filled += count;
        if (filled == capacity) send();
      }
    }
    if (filled > 0) send();
  }
}

/// Forces messages through host memory: host and GPU transfers may take routes that never meet.
class ThroughHost final : public Communicator {
 public:
  explicit ThroughHost(std::shared_ptr<Communicator> inner) : inner_(std::move(inner)) {}
  [[nodiscard]] int rank() const override { return inner_->rank(); }
  [[nodiscard]] int size() const override { return inner_->size(); }
  void all_gather(const Slots& slots) override { inner_->all_gather(slots); }
  void all_to_all(const Pieces& chunks) override { inner_->all_to_all(chunks); }

 private:
  std::shared_ptr<Communicator> inner_;
};

}  // namespace

ParallelContext::ParallelContext(const Parallel& given, std::vector<Placement> placements,
                                 const Parameters& parameters, const Options& options,
                                 LossScaling& scaling, DeviceContext& device)
    : outline_(parameters.outline()),
      groups_(parameters.groups().size()),
      has_matrices_(parameters.any_matrices()) {
  Parallel parallel = given;
  const Zero& zero = parallel.zero;
  const bool data_assumed = zero.stage > 0 && !parallel.data;
  if (data_assumed) parallel.data = parallel.group;
  if (parallel.group) group_ = parallel.group;
  const auto entries = parameters.entries();
  std::vector<Holding> holdings;
  std::vector<DataGroup> data_groups;
  raise_on_all_ranks(*group_, [&] {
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
          !(placements[i].duplicate && is_low_precision(entries[i])), "'", entries[i].name,
          "' is marked as a copy of a weight that may have another name, and so would be rounded ",
          "differently. Give both one name with place() in place of the mark, or keep them exact.");
      const GroupInfo& group = parameters.group(entries[i].group);
      if (group.rule->update.matrices) {
        muon::matrix_shape(entries[i].name, part_of(placements[i], entries[i].weight).shape,
                           entries[i].weight.shape.size(), group.matrices);
      }
      holdings.push_back(
          {placements[i], &entries[i].weight, traits_of(entries[i], group, options)});
    }
    data_groups = data_groups_of(parallel, parameters, placements);
    require(data_groups.empty() || !alone(), "The parallel group has one rank, but must have all ",
            "ranks of the data groups.");
  });

  struct Kind {
    bool any_float16;
    DeviceType device;
    int lag;
    bool averages;
  };
  const Kind own{parameters.any_float16(), parameters.device().type, device.backend().lag(),
                 !data_groups.empty()};
  const auto kinds = gather_values(*group_, own);
  lag_ = std::ranges::max(kinds, {}, &Kind::lag).lag;
  if (std::ranges::any_of(kinds, &Kind::averages)) lag_ = 0;
  if (std::ranges::any_of(kinds, &Kind::any_float16)) scaling.notice_float16();
  if (std::ranges::count(kinds, own.device, &Kind::device) != std::ssize(kinds)) {
    group_ = std::make_shared<ThroughHost>(group_);
  }
  check_settings(*group_, settings_of(options, parameters, scaling, zero));
  layout_.emplace(*group_, holdings);
  const char* advice = data_assumed ? " With zero and a split model, say which ranks hold the "
                                      "same parts: Parallel(data=group)."
                                    : "";
  raise_on_all_ranks(*group_,
                     [&] { check_data_groups(data_groups, parameters, placements, advice); });
  placements_ = std::move(placements);
  if (zero.stage > 0) {
    std::vector<bool> owned(entries.size());
    for (std::size_t i = 0; i < owned.size(); ++i) owned[i] = layout_->owns(i);
    zero::ShardPlan plan(*group_, zero, data_groups, entries, owned);
    raise_on_all_ranks(*group_, [&] {
      if (plan.shard_groups.empty()) return;
      sync_ = make_zero_sync(std::move(plan), entries, options, device.stream());
    });
  } else if (!data_groups.empty()) {
    sync_ = make_all_reduce_sync(std::move(data_groups));
  }
  raise_on_all_ranks(*group_, [&] {
    for (std::size_t i = 0; i < entries.size(); ++i) {
      require(!entries[i].state || entries[i].shard == sync_->sharding().shard(i), "The state of '",
              entries[i].name, "' is not cut as ZeRO would now cut it. Add parameters only at the ",
              "end, or build a new optimizer and load the whole state into it.");
    }
  });
}

void ParallelContext::broadcast_weights(const Parallel& parallel, const ParallelContext& earlier,
                                        Entries entries, DeviceContext& device) {
  broadcast_ = earlier.broadcast_;
  const auto data_groups = sync_->data_groups();
  if (!parallel.broadcast_weights || data_groups.empty()) return;
  // Without ZeRO a data-parallel group may mix devices, so the size must not depend on them.
  const i64 bucket_bytes = parallel.zero.bucket_bytes.value_or(zero::kHostBucketBytes);
  for (const DataGroup& data_group : data_groups) {
    broadcast_group(data_group, entries, broadcast_, bucket_bytes, device.ops());
  }
  for (const Entry& entry : entries) broadcast_.insert(entry.name);
}

void ParallelContext::assign(Parameters& parameters) {
  knows_layout_ = !layout_ || parameters.outline() == outline_;
  if (!knows_layout_) return;
  for (std::size_t i = 0; i < parameters.entries().size(); ++i) {
    parameters.set_role(i, !layout_ || layout_->owns(i), std::nullopt);
    if (layout_) parameters.set_key(i, placements_[i].name);
  }
  sync_->sharding().assign(parameters);
}

void ParallelContext::check_layout() const {
  require<StepError>(
      knows_layout_, "The parameters' names, groups, shapes, dtypes or device have ",
      "changed since the ranks compared them. Build the optimizer after such changes ",
      "(in C++, or call distribute again on all ranks).");
}

void ParallelContext::combine(const Slots& slots, DeviceContext& device) const {
  if (alone()) return group_->all_gather(slots);
  all_gather_on(*group_, slots, [&]() -> DeviceOps& { return device.ops(); });
}

}  // namespace halfstep
