#include <algorithm>
#include <array>

#include "checkpoint/load_stages.h"
#include "core/cursor.h"
#include "math/codes.h"
#include "math/rule_table.h"
#include "step/state_view.h"

namespace halfstep::checkpoint {
namespace {

using math::kGroup;

/// The elements handled at once. Each takes nine bytes of scratch memory.
constexpr i64 kSpan = 4 * kBatch;

// Markers that take the place of an element's scale.
constexpr i32 kPlainValue = -1;
constexpr i32 kNotLoaded = -2;

/// The values or codes that a checkpoint holds for a span of a parameter's elements.
struct Arrived {
  explicit Arrived(i64 count) : values(count), codes(count), scales(count, kNotLoaded) {}

  void take(const Move& move, const Slot& slot, i64 at) {
    if (!slot.coded()) {
      convert(move.source, slot.type.carrier, move.count, &values[at], DType::float32, {});
      std::fill_n(&scales[at], move.count, kPlainValue);
      return;
    }
    std::copy_n(move.source, move.count, reinterpret_cast<char*>(&codes[at]));
    for (i64 i = 0; i < move.count; ++i) scales[at + i] = move.scales[(move.place + i) / kGroup];
  }

  /// Writes one group's codes and scale, unless none of it was loaded. Unloaded elements of a
  /// loaded group are FSDP's padding or a neighbour in its flat parameter, and start from zero.
  void write_group(bool square, i64 first, i64 count, u8* to, u16& scale) {
    const std::span own(&scales[first], count);
    const i32 highest = std::ranges::max(own);
    if (highest == kNotLoaded) return;
    if (highest >= 0 &&
        std::ranges::all_of(own, [=](i32 s) { return s == highest || s == kNotLoaded; })) {
      std::copy_n(&codes[first], count, to);
      scale = static_cast<u16>(highest);
      return;
    }
    for (i64 i = first; i < first + count; ++i) {
      if (scales[i] >= 0)
        values[i] = math::decode_one(square, codes[i], static_cast<u16>(scales[i]));
    }
    scale = math::encode_group(square, &values[first], count, to);
  }

  std::vector<float> values;
  std::vector<u8> codes;
  std::vector<i32> scales;
};

}  // namespace

void decode_move(const Move& move, bool square, void* values, DType dtype) {
  std::array<float, 1024> tile;
  for (i64 done = 0; done < move.count; done += std::ssize(tile)) {
    const i64 count = std::min(std::ssize(tile), move.count - done);
    for (i64 i = 0; i < count; ++i) {
      tile[i] = math::decode_one(square, static_cast<u8>(move.source[done + i]),
                                 move.scales[(move.place + done + i) / kGroup]);
    }
    convert(tile.data(), DType::float32, count, at_offset<char>(values, done * size_of(dtype)),
            dtype, {});
  }
}

void fill_codes(Archive& archive, const Contents& contents, std::span<const Target* const> targets,
                std::size_t moment, StagerPool& stagers) {
  const Entry& entry = StateView(*contents.optimizer).entry(targets[0]->local.parameter.value());
  const ParameterState& state = entry.state.value();
  const ElementView codes{state.moments[moment], 0};
  const ElementView scales{state.scales[moment], 0};
  const bool square = entry.rule->is_square(moment);
  for (i64 first = 0; first < entry.range().size(); first += kSpan) {
    const i64 count = std::min(kSpan, entry.range().size() - first);
    Arrived arrived(count);
    for (const Target* target : targets) {
      const i64 start = target->local.value.first - entry.range().begin - first;
      const Range wanted{std::max<i64>(-start, 0),
                         std::min(count - start, target->local.part.elements())};
      if (wanted.size() <= 0) continue;
      const i64 at = start + wanted.begin;
      const auto index = target->stored.record.slot_named(entry.rule->state[moment].name);
      if (!index) {
        std::fill_n(&arrived.scales[at], wanted.size(), kPlainValue);
        continue;
      }
      const Slot& slot = target->stored.record.slots[*index];
      archive.read(target->stored, *index, flat_range_of(target->local.part, wanted), stagers,
                   [&](const Batch& batch, HostStager& /*stager*/) {
                     for (const Move& move : batch.moves) arrived.take(move, slot, at + move.local);
                   });
    }
    stagers.run(divide_up(count, kBatch), [&](std::size_t job, HostStager& stager) {
      const i64 at = static_cast<i64>(job) * kBatch;
      const i64 length = std::min(kBatch, count - at);
      const i64 group = (first + at) / kGroup;
      const i64 groups = divide_up(length, kGroup);
      // Reading first brings a GPU's values to where they will be written.
      stager.read(codes, first + at, length, 0);
      stager.read(scales, group, groups, 1);
      auto* to = static_cast<u8*>(stager.begin_write(codes, first + at, length, 0));
      auto* floors = static_cast<u16*>(stager.begin_write(scales, group, groups, 1));
      for (i64 i = 0; i < length; i += kGroup) {
        arrived.write_group(square, at + i, std::min(kGroup, length - i), to + i,
                            floors[i / kGroup]);
      }
      stager.end_write(codes, first + at, length, 0);
      stager.end_write(scales, group, groups, 1);
    });
  }
}

}  // namespace halfstep::checkpoint
