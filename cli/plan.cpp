// The plan command: the memory that training takes with each choice of offload, by arithmetic.
#include <algorithm>
#include <cmath>

#include "commands.h"
#include "setup.h"
#include "terminal.h"

namespace halfstep::cli {
namespace {

/// A rank's bytes for each parameter of the model.
struct Shares {
  Shares(const Setup& setup, i64 ranks, int stage)
      : is_sharded(stage > 0 && ranks > 1),
        is_replicated(stage == 0 && ranks > 1),
        shard(is_sharded ? 1 / static_cast<double>(ranks) : 1),
        own_gradients(is_sharded && stage == 2 ? 0 : setup.weight()),
        // ZeRO sums its shard of the gradients in the masters' type.
        means(is_sharded ? static_cast<double>(size_of(real_dtype(setup.dtype))) * shard : 0),
        state((setup.master() + setup.moments()) * shard) {}

  bool is_sharded;
  bool is_replicated;  ///< As under DDP, which needs all gradients on the GPU until the step.
  double shard;
  double own_gradients;
  double means;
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
std::vector<Choice> choices_for(const Setup& setup, const Shares& shares) {
  const u64 weights = bytes_of(setup, setup.weight());
  const u64 gradients = bytes_of(setup, shares.own_gradients + shares.means);
  const u64 leaving = bytes_of(setup, shares.is_sharded ? shares.means : shares.own_gradients);
  const u64 state = bytes_of(setup, shares.state);
  const u64 window = Offload{}.window_bytes;
  const u64 spared = shares.is_replicated ? 0 : leaving - std::min(window, leaving);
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

void add_fit(const Arguments& arguments, Setup setup, i64 ranks, int stage, Result& result) {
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
    for (const Choice& choice : choices_for(setup, {setup, ranks, stage})) {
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
  const i64 ranks = count_or(arguments, "ranks", 1, 1 << 20);
  const int stage = std::stoi(word_or(arguments, "zero", "0", {"0", "1", "2"}));
  const Shares shares(setup, ranks, stage);
  const double gradients = shares.own_gradients + shares.means;
  const double read = shares.is_sharded ? shares.means / shares.shard : setup.weight();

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
  add("masters", "masters", setup.master() * shares.shard);
  add("moments", "moments", setup.moments() * shares.shard);
  add("total", "total", setup.weight() + gradients + shares.state);
  add("moved", "moved in memory by a step", setup.traffic(read) * shares.shard);
  add("sent", "sent to other ranks in a step",
      2 * setup.weight() * (1 - 1 / static_cast<double>(ranks)));
  result.text += table(rows);

  rows = {{"offload", "GPU", "host", "disk"}};
  for (const Choice& choice : choices_for(setup, shares)) {
    result.json["choices"].push_back(as_json(choice));
    rows.push_back(
        {choice.offload, in_bytes(choice.gpu), in_bytes(choice.host), in_bytes(choice.disk)});
  }
  result.text += "\n" + table(rows);
  add_fit(arguments, setup, ranks, stage, result);
  return result;
}

}  // namespace halfstep::cli
