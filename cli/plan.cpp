// The plan command: the memory that training takes with each choice of offload, by arithmetic.
#include <algorithm>
#include <cmath>

#include "commands.h"
#include "setup.h"
#include "terminal.h"

namespace halfstep::cli {
namespace {

/// The options that plan has beyond the model and the rule.
struct Training {
  explicit Training(const Arguments& arguments)
      : ranks(count_or(arguments, "ranks", 1, 1 << 20)),
        stage(std::stoi(word_or(arguments, "zero", "0", {"0", "1", "2"}))),
        accumulates(word_or(arguments, "accumulate", "no", {"yes", "no"}) == "yes"),
        averages(word_or(arguments, "ema", "no", {"yes", "no"}) == "yes") {}

  i64 ranks;
  int stage;
  bool accumulates;
  bool averages;
};

/// A rank's bytes for each parameter of the model.
struct Footprint {
  Footprint(const Setup& setup, const Training& training)
      : is_sharded(training.stage > 0 && training.ranks > 1),
        is_replicated(training.stage == 0 && training.ranks > 1),
        shard(is_sharded ? 1 / static_cast<double>(training.ranks) : 1),
        own_gradients(is_sharded && training.stage == 2 ? 0 : setup.weight()) {
    // Sums of gradients and the average have the masters' type.
    const auto real = static_cast<double>(size_of(real_dtype(setup.dtype)));
    // The sums replace the gradients, except that DDP keeps its own. ZeRO-2 sums its shard anyway.
    if (training.accumulates && own_gradients > 0 && real > own_gradients)
      own_gradients = real + (is_replicated ? own_gradients : 0);
    gradient_read = is_sharded || training.accumulates ? real : setup.weight();
    means = is_sharded ? real * shard : 0;
    average = training.averages ? real * shard : 0;
    state = (setup.master() + setup.moments()) * shard + average;
  }

  bool is_sharded;
  bool is_replicated;  ///< As under DDP, which needs all gradients on the GPU until the step.
  double shard;
  double own_gradients;
  double gradient_read;  ///< The size of an element of the gradient that the step reads.
  double means;
  double average;
  double state;
};

/// Where a rank's bytes are with one value of the keyword `offload`.
struct Choice {
  std::string offload;
  u64 gpu;
  u64 host;
  u64 disk;
};

u64 bytes_of(const Setup& setup, double each) {
  return static_cast<u64>(std::llround(each * static_cast<double>(setup.parameters)));
}

/// The choices from the fastest to the one that needs the least memory.
std::vector<Choice> choices_for(const Setup& setup, const Footprint& footprint) {
  const u64 weights = bytes_of(setup, setup.weight());
  const u64 gradients = bytes_of(setup, footprint.own_gradients + footprint.means);
  const u64 leaving =
      bytes_of(setup, footprint.is_sharded ? footprint.means : footprint.own_gradients);
  const u64 state = bytes_of(setup, footprint.state);
  const u64 window = Offload{}.window_bytes;
  const u64 spared = footprint.is_replicated ? 0 : leaving - std::min(window, leaving);
  const u64 least = weights + gradients - spared;
  return {{"False", weights + gradients + state, 0, 0},
          {"True", weights + gradients, state, 0},
          {"Offload(gradients=True)", least, state + leaving, 0},
          {"Offload(path=...)", weights + gradients, std::min(window, state), state},
          {"Offload(gradients=True, path=...)", least, leaving + std::min(window, state), state}};
}

Json as_json(const Choice& choice) {
  return {{"offload", choice.offload},
          {"gpu", choice.gpu},
          {"host", choice.host},
          {"disk", choice.disk}};
}

/// The formats that `--fit` may name, from the most exact on. The command line may fix a part.
std::vector<Format> formats_for(const Setup& setup, const Arguments& arguments) {
  std::vector<Format> formats;
  for (const bool master : {true, false}) {
    for (const Moments moments : {Moments::fp32, Moments::bf16, Moments::eight_bit}) {
      const Format format{moments, master};
      const bool is_asked =
          (!arguments.options.contains("moments") || moments == setup.format.moments) &&
          (!arguments.options.contains("master") || master == setup.format.master_weights);
      const bool exists = (master || setup.dtype == DType::bfloat16) &&
                          (moments == Moments::fp32 || setup.dtype != DType::float64) &&
                          (format == Format{} || setup.can_be_low_precision());
      if (format == setup.format || (is_asked && exists)) formats.push_back(format);
    }
  }
  return formats;
}

void add_fit(const Arguments& arguments, Setup setup, const Training& training, Result& result) {
  const auto gpu = size_option(arguments, "fit");
  const auto host = size_option(arguments, "host");
  const auto disk = size_option(arguments, "disk");
  const auto given = size_option(arguments, "activations");
  require<UsageError>(gpu || !(host || disk || given),
                      "--activations, --host and --disk need --fit.");
  if (!gpu) return;
  const u64 activations = given.value_or(*gpu / 4);
  u64 least = ~u64{0};
  for (const Format& format : formats_for(setup, arguments)) {
    setup.format = format;
    for (const Choice& choice : choices_for(setup, {setup, training})) {
      least = std::min(least, choice.gpu);
      if (choice.gpu + activations > *gpu || choice.host > host.value_or(choice.host) ||
          choice.disk > disk.value_or(choice.disk))
        continue;
      result.json["fit"] = as_json(choice);
      result.json["fit"]["moments"] = to_string(format.moments);
      result.json["fit"]["master_weights"] = format.master_weights;
      result.text +=
          cat("\nThe most exact set-up that fits is offload=", choice.offload,
              format.moments == Moments::fp32 ? "" : cat(", moments=\"", format.moments, "\""),
              format.master_weights ? "" : ", master_weights=False", ".\nIt leaves ",
              in_bytes(*gpu - choice.gpu), " of the GPU for activations, and takes ",
              in_bytes(choice.host), " on the host and ", in_bytes(choice.disk), " on disk.\n");
      if (choice.disk > 0)
        result.text += "Each step reads and writes all of that file. --disk 0 rules a disk out.\n";
      return;
    }
  }
  result.json["fit"] = nullptr;
  result.text += least + activations > *gpu
                     ? cat("\nNothing fits: each GPU needs at least ", in_bytes(least), " beside ",
                           in_bytes(activations),
                           " of activations.\nShard the weights, as FSDP2 does, or give fewer "
                           "--activations.\n")
                     : "\nNothing fits: the host or the disk has too little room.\n";
}

}  // namespace

Result plan(const Arguments& arguments) {
  const Setup setup(arguments);
  const Training training(arguments);
  const i64 ranks = training.ranks;
  const int stage = training.stage;
  const Footprint footprint(setup, training);
  const double gradients = footprint.own_gradients + footprint.means;

  Result result{{{"parameters", setup.parameters}, {"ranks", ranks}, {"zero", stage}},
                cat(setup.parameters, " parameters in ", setup.describe(), "; ranks: ", ranks,
                    ", zero: ", stage, "\n\n")};
  std::vector<std::vector<std::string>> rows{{"on each rank", "size", "bytes a parameter"}};
  const auto add = [&](const char* key, const char* title, double each) {
    result.json[key] = bytes_of(setup, each);
    rows.push_back({title, in_bytes(bytes_of(setup, each)), fixed(each, 2)});
  };
  add("weights", "weights", setup.weight());
  add("gradients", "gradients", gradients);
  add("masters", "masters", setup.master() * footprint.shard);
  add("moments", "moments", setup.moments() * footprint.shard);
  if (training.averages) add("ema", "ema", footprint.average);
  add("total", "total", setup.weight() + gradients + footprint.state);
  add("moved", "moved in memory by a step",
      setup.traffic(footprint.gradient_read) * footprint.shard + 2 * footprint.average);
  add("sent", "sent to other ranks in a step",
      2 * setup.weight() * (1 - 1 / static_cast<double>(ranks)));
  result.text += table(rows);

  rows = {{"offload", "GPU", "host", "disk"}};
  for (const Choice& choice : choices_for(setup, footprint)) {
    result.json["choices"].push_back(as_json(choice));
    rows.push_back(
        {choice.offload, in_bytes(choice.gpu), in_bytes(choice.host), in_bytes(choice.disk)});
  }
  result.text += "\n" + table(rows);
  add_fit(arguments, setup, training, result);
  return result;
}

}  // namespace halfstep::cli
