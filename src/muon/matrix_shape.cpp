#include "muon/matrix_shape.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "comm/wire.h"
#include "core/text.h"

namespace halfstep {

std::vector<Quintic> polar_express(std::size_t steps) {
  // For singular values from 0.001 to 1. Each step is the best quintic for what the last one left.
  constexpr std::array<Quintic, 7> kSteps{{
      {8.28721201814563, -23.595886519098837, 17.300387312530933},
      {4.107059111542203, -2.9478499167379106, 0.5448431082926601},
      {3.9486908534822946, -2.908902115962949, 0.5518191394370137},
      {3.3184196573706015, -2.488488024314874, 0.51004894012372},
      {2.300652019954817, -1.6689039845747493, 0.4188073119525673},
      {1.891301407787398, -1.2679958271945868, 0.37680408948524835},
      {1.8750014808534479, -1.2500016453999487, 0.3750001645474248},
  }};
  std::vector<Quintic> all(steps, {1.875, -1.25, 0.375});
  for (std::size_t t = 0; t < std::min(steps, kSteps.size()); ++t) {
    // The paper's room for rounding: each step, and the norm, divide their input by 1.01.
    const double room = t == 0 ? 1.01 * 1.01 : 1.01;
    const auto [a, b, c] = kSteps[t];
    all[t] = {a / room, b / (room * room * room), c / (room * room * room * room * room)};
  }
  return all;
}

namespace muon {

double MatrixShape::cost(std::size_t steps) const {
  double sum = 0;
  for (const Block& block : blocks) {
    const auto n = static_cast<double>(std::min(block.rows, block.columns));
    const auto m = static_cast<double>(std::max(block.rows, block.columns));
    // Two of a step's three products are symmetric. The passes over memory count for thin matrices.
    sum += static_cast<double>(steps) * n * n * (1.6 * m + 0.6 * n) + 64 * n * m;
  }
  return sum;
}

MatrixShape matrix_shape(const std::string& name, const std::vector<i64>& shape,
                         std::size_t local_dims, const Matrices& matrices) {
  const std::size_t dims = std::min(local_dims, shape.size());
  require(dims >= 2, "Muon only supports parameters of 2 or more dimensions, and '", name,
          "' has the shape ", shape, ". Give it a group with the rule 'adamw'. A parameter that ",
          "FSDP1 has flattened needs FSDP2 or ZeRO.");
  require(dims != 3 || matrices.stacked, "'", name, "' has the shape ", shape, ", which may be a ",
          "stack of matrices or a convolution's kernel. Give its group `stacked`: true or false.");
  MatrixShape found{shape.size() - (matrices.stacked.value_or(false) ? 2 : dims)};
  const auto first = shape.begin() + static_cast<std::ptrdiff_t>(found.stack_dims);
  found.rows = *first;
  found.columns = std::reduce(first + 1, shape.end(), i64{1}, std::multiplies());
  const auto sizes = matrices.blocks.empty() ? std::vector{found.rows} : matrices.blocks;
  const i64 total = std::reduce(sizes.begin(), sizes.end());
  require(total == found.rows || total == found.columns, "The blocks ", sizes,
          " add up to neither ", "the ", found.rows, " rows nor the ", found.columns,
          " columns of '", name, "'.");
  for (i64 start = 0; const i64 size : sizes) {
    found.blocks.push_back(total == found.rows ? Block{start * found.columns, size, found.columns}
                                               : Block{start, found.rows, size});
    start += size;
  }
  return found;
}

void validate(const Matrices& matrices) {
  require(!matrices.steps.empty() && matrices.steps.size() < 100,
          "The number of Newton-Schulz steps must be from 1 to 99, not ", matrices.steps.size(),
          ".");
  require(std::ranges::all_of(matrices.blocks,
                              [](i64 size) { return size > 0 && size < i64{1} << 40; }),
          "The sizes of blocks must be positive, not ", matrices.blocks, ".");
  // The steps act on each singular value alone, and those start from 0 to 1.
  for (double start = 1; start > 1e-6; start *= 0.98) {
    double x = start;
    for (const auto& [a, b, c] : matrices.steps) x *= a + x * x * (b + x * x * c);
    require(std::abs(x) <= 100,
            "The Newton-Schulz coefficients diverge: they take the singular value ", roughly(start),
            " to ", roughly(x), ".");
  }
}

std::string describe(const Matrices& matrices) {
  std::string steps;
  for (const auto& [a, b, c] : matrices.steps) steps += cat(a, " ", b, " ", c, " ");
  return cat(", ", matrices.steps.size(), " steps (of checksum ", hash_of(steps) % 100000,
             "), adjust_lr_fn number ", static_cast<int>(matrices.scale), ", blocks ",
             matrices.blocks, matrices.stacked.value_or(false) ? ", stacked" : "");
}

}  // namespace muon
}  // namespace halfstep
