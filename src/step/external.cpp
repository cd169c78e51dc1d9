#include "step/external.h"

#include "step/plan.h"

namespace halfstep {
namespace {

Start start_of(const Tensor& state) { return {{state.data, kNoWalk, state.dtype, true}, 0}; }

void copy_masters(const Parameters& parameters, std::span<const std::size_t> indices,
                  math::Copy how, Tools& tools, int threads) {
  PieceList list{.pieces = {}, .walks = {}, .threads = threads};
  for (const std::size_t index : indices) {
    const Entry& entry = parameters.at(index);
    if (!entry.state || !entry.state->master) continue;
    Start to = start_of(*entry.state->master);
    Start from{operand_of(entry.weight, entry.order, entry.name, list.walks), entry.range().begin};
    if (how == math::Copy::to_weights) std::swap(to, from);
    add_copy(list, to, from, entry.range().size());
  }
  tools.copy(list, how, 1);
}

}  // namespace

std::vector<std::size_t> hand_over(const Parameters& parameters,
                                   std::span<const math::GroupDecision> groups, Tools& tools,
                                   int threads) {
  std::vector<std::size_t> stepped;
  std::vector<PieceList> lists(groups.size(), {.pieces = {}, .walks = {}, .threads = threads});
  for (std::size_t i = 0; i < parameters.entries().size(); ++i) {
    const Entry& entry = parameters.at(i);
    if (!entry.stepped() || !entry.state || !entry.state->gradient) continue;
    stepped.push_back(i);
    PieceList& list = lists[entry.group];
    add_copy(list, start_of(*entry.state->gradient),
             {gradient_of(entry, list.walks), entry.range().begin}, entry.range().size());
  }
  for (std::size_t g = 0; g < lists.size(); ++g) {
    tools.copy(lists[g], math::Copy::scaled, groups[g].multiplier);
  }
  copy_masters(parameters, stepped, math::Copy::from_weights, tools, threads);
  return stepped;
}

void take_back(const Parameters& parameters, std::span<const std::size_t> indices, Tools& tools,
               int threads) {
  copy_masters(parameters, indices, math::Copy::to_weights, tools, threads);
}

}  // namespace halfstep
