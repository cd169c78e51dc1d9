// The inspect, verify and export commands.
#include <halfstep/checkpoint.h>

#include <algorithm>

#include "checkpoint/settings.h"
#include "commands.h"
#include "core/paths.h"
#include "core/text.h"
#include "terminal.h"

namespace halfstep::cli {
namespace {

std::uint64_t bytes_of(const CheckpointSummary& summary) {
  std::uint64_t bytes = 0;
  for (const FileSummary& file : summary.files) bytes += file.bytes;
  return bytes;
}

std::string counted(std::size_t count, const char* noun) {
  return cat(count, " ", noun, count == 1 ? "" : "s");
}

void add_run(const RunState& run, Result& result) {
  const auto scale = run.loss_scale_override || !run.loss_scale
                         ? run.loss_scale_override
                         : std::optional(run.loss_scale->scale());
  result.json["steps"] = run.steps;
  result.json["loss_scale"] = scale ? Json(*scale) : Json();
  result.text += cat(counted(run.steps, "step"), scale ? cat(", loss scale ", *scale) : "", "\n");
}

void add_groups(const std::string& rule, const std::vector<SavedGroup>& groups, Result& result) {
  std::vector<std::vector<std::string>> rows{{"group", "lr", "weight_decay", "rule", "settings"}};
  result.json["rule"] = rule;
  result.json["groups"] = Json::array();
  for (const SavedGroup& group : groups) {
    Json json{{"index", group.index}, {"name", group.name}, {"rule", group.rule}};
    checkpoint::for_each_setting(
        group, [&](const std::string& key, const auto& value) { json[key] = value; });
    result.json["groups"].push_back(json);
    const Hyperparameters& h = group.hyperparameters;
    const std::string name = cat(group.index, group.name.empty() ? "" : " ", group.name);
    if (const math::RuleInfo* known = math::find_rule(group.rule)) {
      rows.push_back({name, cat(h.lr), cat(h.weight_decay), group.rule, known->describe(h, 2)});
    } else {
      rows.push_back({name, "", "", group.rule, "known only to a newer halfstep"});
    }
  }
  if (!groups.empty()) result.text += "\n" + table(rows);
}

void add_tensors(const std::vector<TensorSummary>& tensors, Result& result) {
  std::vector<std::vector<std::string>> rows{
      {"tensor", "kind", "dtype", "shape", "step", "pieces", "size", "holds"}};
  result.json["tensors"] = Json::array();
  for (const TensorSummary& t : tensors) {
    result.json["tensors"].push_back({{"name", t.name},
                                      {"kind", to_string(t.kind)},
                                      {"rank", t.rank ? Json(*t.rank) : Json()},
                                      {"dtype", t.dtype},
                                      {"shape", t.shape},
                                      {"step", t.step},
                                      {"pieces", t.pieces},
                                      {"bytes", t.bytes},
                                      {"slots", t.slots}});
    std::string slots;
    for (const std::string& slot : t.slots) slots += cat(slots.empty() ? "" : ", ", slot);
    rows.push_back({t.name, cat(t.kind, t.rank ? " per rank" : ""), t.dtype, cat(t.shape),
                    t.kind == TensorKind::parameter ? cat(t.step) : "", cat(t.pieces),
                    in_bytes(t.bytes), slots.empty() ? "nothing: it is frozen" : slots});
  }
  result.text += "\n" + table(rows);
}

}  // namespace

/// The operand, or the folder of masters that the Trainer adapter puts in its checkpoints.
static std::string folder_of(const Arguments& arguments) {
  const std::string& given = arguments.operands[0];
  const std::filesystem::path path = local_path(given);
  std::error_code error;
  const bool is_inside =
      !exists(path / "manifest.json", error) && exists(path / "halfstep/manifest.json", error);
  return is_inside ? (path / "halfstep").native() : given;
}

Result inspect(const Arguments& arguments) {
  const CheckpointSummary summary = inspect_checkpoint(folder_of(arguments));
  std::uint64_t parameters = 0;
  for (const TensorSummary& tensor : summary.tensors) {
    if (tensor.kind == TensorKind::parameter)
      parameters += TensorView{.shape = tensor.shape}.elements();
  }
  Result result{
      {{"format_version", summary.format_version},
       {"ranks", summary.ranks},
       {"parameters", parameters},
       {"bytes", bytes_of(summary)},
       {"steps", nullptr},
       {"loss_scale", nullptr},
       {"files", Json::array()}},
      cat("format version ", summary.format_version, ", saved by ", counted(summary.ranks, "rank"),
          "\n", counted(parameters, "parameter"), ", ", in_bytes(bytes_of(summary)), " in ",
          counted(summary.files.size(), "file"), "\n")};
  for (const auto& [name, bytes] : summary.files) {
    result.json["files"].push_back({{"name", name}, {"bytes", bytes}});
  }
  if (summary.run) add_run(*summary.run, result);
  add_groups(summary.rule, summary.groups, result);
  add_tensors(summary.tensors, result);
  return result;
}

Result verify(const Arguments& arguments) {
  const std::string folder = folder_of(arguments);
  Meter meter("Verifying");
  verify_checkpoint(folder, std::ref(meter));
  const CheckpointSummary summary = inspect_checkpoint(folder);
  return {{{"ok", true}, {"tensors", summary.tensors.size()}, {"bytes", bytes_of(summary)}},
          cat("The checkpoint is sound: ", counted(summary.tensors.size(), "tensor"), ", ",
              in_bytes(bytes_of(summary)), ".\n")};
}

Result export_weights(const Arguments& arguments) {
  const auto dtype = dtype_option(arguments);
  std::filesystem::path file =
      arguments.operands.size() > 1 ? local_path(arguments.operands[1]) : "";
  std::error_code error;
  if (!file.has_filename() || is_directory(file, error)) file /= "model.safetensors";
  Meter meter("Exporting");
  const std::uint64_t bytes = export_model(folder_of(arguments), file, dtype, std::ref(meter),
                                           arguments.options.contains("ema"));
  const auto tensors = inspect_checkpoint(folder_of(arguments)).tensors;
  const auto frozen = std::ranges::count_if(tensors, [](const auto& t) { return t.slots.empty(); });
  return {{{"ok", true}, {"file", file.native()}, {"bytes", bytes}, {"left_out", frozen}},
          cat("Wrote ", printable(file.native()), ", ", in_bytes(bytes), ".\n",
              frozen == 0 ? ""
                          : cat("It lacks ", counted(frozen, "frozen weight"),
                                " that the save left out.\n"))};
}

}  // namespace halfstep::cli
