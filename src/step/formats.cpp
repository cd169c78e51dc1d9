#include <array>

#include "core/float_mode.h"
#include "core/text.h"
#include "math/codes.h"
#include "math/rule_table.h"
#include "step/options.h"

namespace halfstep {
namespace {

constexpr std::array kMomentsNames{"fp32", "bf16", "8bit"};

bool is_square(const std::string& rule, std::size_t moment) {
  const math::RuleInfo& info = math::rule_named(rule);
  require(moment < info.state.size(), "The rule ", rule, " has no moment number ", moment, ".");
  return info.is_square(moment);
}

/// Calls `visit(values, codes, scale, count)` on each group.
template <class Visit>
void for_each_group(const TensorView& codes, const TensorView& scales, const TensorView& values,
                    const Visit& visit) {
  const i64 count = codes.elements();
  const auto check = [](const char* what, const TensorView& tensor, DType dtype, i64 elements) {
    require(tensor.dtype == dtype && tensor.elements() == elements && tensor.device == Device{} &&
                flaw_of(tensor, true).empty() &&
                !strided_layout(tensor, row_major(tensor.shape.size()), what),
            what, " must be ", elements, " adjacent elements of ", dtype, " on the host, not ",
            describe(tensor), ".");
  };
  check("The codes", codes, DType::uint8, count);
  check("The scales", scales, DType::bfloat16, divide_up(count, math::kGroup));
  check("The values", values, DType::float32, count);
  const DefaultFloatMode mode;
  for (i64 first = 0; first < count; first += math::kGroup) {
    visit(static_cast<float*>(values.data) + first, static_cast<u8*>(codes.data) + first,
          static_cast<u16*>(scales.data)[first / math::kGroup],
          smaller(math::kGroup, count - first));
  }
}

}  // namespace

std::string to_string(Moments moments) {
  return kMomentsNames.at(static_cast<std::size_t>(moments));
}

Moments moments_named(const std::string& name) {
  for (std::size_t i = 0; i < kMomentsNames.size(); ++i) {
    if (name == kMomentsNames[i]) return static_cast<Moments>(i);
  }
  throw ArgumentError(
      cat("moments must be 'fp32', 'bf16' or '8bit', not '", name.substr(0, 40), "'."));
}

std::optional<DType> master_dtype(DType weight, const Format& format, const math::RuleInfo& rule) {
  return format.master_weights ? extra_dtype(weight, rule.update.whole_master) : std::nullopt;
}

bool is_low_precision(const Entry& entry) {
  return (entry.format.moments != Moments::fp32 && entry.formula->moments > 0) ||
         (!entry.format.master_weights && entry.weight.dtype == DType::bfloat16);
}

void check_format(const Entry& entry, std::size_t count) {
  if (entry.format == Format{}) return;
  const auto [moments, master_weights] = entry.format;
  require(entry.rule->update.fused,
          "A wrapped optimizer keeps its own state, so low-precision state is ",
          "for the built-in rules.");
  require(master_weights || entry.weight.dtype != DType::float16, "'", entry.name, "' is float16, ",
          "whose range is too small to do without a master. Use bfloat16, or master_weights=True.");
  require(moments == Moments::fp32 || entry.weight.dtype != DType::float64, "'", entry.name,
          "' is float64, and cannot have ", moments,
          " moments. Give it a group with fp32 moments.");
  for (const math::StateSlot& slot : entry.rule->state.first(count)) {
    require(slot.quantise != math::Quantise::never, "The state '", slot.name, "' of '", entry.name,
            "' needs the exact format.",
            entry.rule->formulas.size() > 1
                ? " Turn off the setting that keeps it, such as amsgrad."
                : "");
  }
}

void decode_moment(const std::string& rule, std::size_t moment, const TensorView& codes,
                   const TensorView& scales, const TensorView& values) {
  const bool square = is_square(rule, moment);
  for_each_group(codes, scales, values, [=](float* to, const u8* from, u16 scale, i64 count) {
    for (i64 i = 0; i < count; ++i) to[i] = math::decode_one(square, from[i], scale);
  });
}

void encode_moment(const std::string& rule, std::size_t moment, const TensorView& codes,
                   const TensorView& scales, const TensorView& values) {
  const bool square = is_square(rule, moment);
  for_each_group(codes, scales, values, [=](const float* from, u8* to, u16& scale, i64 count) {
    scale = math::encode_group(square, from, count, to);
  });
}

}  // namespace halfstep
