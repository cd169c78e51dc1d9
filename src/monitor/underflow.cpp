#include "monitor/underflow.h"

#include <cmath>

#include "core/characters.h"
#include "monitor/messages.h"

namespace halfstep::monitor {
namespace {

// A zero may be genuine, as in an embedding's unused rows. Faint elements show that magnitudes
// reach float16's lower limit, and so that many zeros are underflow.
constexpr double kFaintShare = 0.25;
// Some gradients are nothing but rounding, such as that of attention's key bias.
constexpr double kShareOfModel = 0.01;

}  // namespace

bool may_underflow(const Entry& entry, bool scaled) {
  return entry.weight.dtype == DType::float16 || (scaled && entry.weight.dtype == DType::float32);
}

std::string find_underflow(std::span<const Entry> entries,
                           std::span<const math::TensorStats> tensor_stats, double loss_scale) {
  double elements = 0;
  double zeros = 0;
  double affected = 0;
  std::vector<std::string> named;
  for (std::size_t i = 0; i < entries.size(); ++i) {
    if (!may_underflow(entries[i], loss_scale != 1)) continue;
    const math::TensorStats& s = tensor_stats[i];
    elements += s.elements;
    zeros += s.zeros;
    if (s.faint == 0 || s.faint < kFaintShare * (s.elements - s.zeros)) continue;
    affected += s.elements;
    const auto percent = std::lround(100 * (s.zeros + s.faint) / s.elements);
    named.push_back(cat("'", printable(entries[i].name), "' (", percent, " %)"));
  }
  const std::string start = cat("at a loss scale of ", loss_scale, ", float16 gradients underflow");
  const char* advice = " Use a dynamic or higher loss scale, or bfloat16.";
  if (elements > 0 && zeros == elements)
    return cat(start, ", or the loss is flat: all are zero.", advice);
  if (affected == 0 || affected < kShareOfModel * elements) return {};
  return cat(start, ". These have many elements that are zero or nearly so: ",
             list_of(named, [](const std::string& text) { return text; }), ".", advice);
}

}  // namespace halfstep::monitor
