// The low-precision formats in a checkpoint.
#include "common.h"
#include "support/zero_model.h"

namespace halfstep::test {
namespace {

ZeroModel model_in(const Format& format, int seed, const Target& target = cpu_target()) {
  return {target, seed, "adamw", ZeroModel::kSettings, format};
}

void take_step(ZeroModel& model, int seed) {
  model.backward(seed);
  model.step();
}

/// Of an optimizer on the host.
Values moment_of(const Optimizer& optimizer, std::size_t parameter, std::size_t k) {
  const ParameterState& state = *optimizer.state(parameter);
  if (state.scales.empty()) return Buffer(cpu_target(), state.moments[k]).download();
  const Buffer values(cpu_target(), DType::float32, state.moments[k].shape);
  decode_moment(optimizer.rule(), k, state.moments[k], state.scales[k], values.view());
  return values.download();
}

TEST_P(Checkpoints, ALeanFormatGoesOnBitForBitAtAnyZeroSize) {
  const bool on_cpu = target().device.type == DeviceType::cpu;
  for (const Format& format : kLowPrecisionFormats) {
    if (!on_cpu && format != kLowPrecisionFormats.back()) continue;
    const Scratch folder;
    ZeroModel unbroken = model_in(format, 0);
    take_step(unbroken, 0);
    save(folder, {&unbroken.optimizer});
    for (const int ranks : {3, 2}) {
      if (!on_cpu && ranks == 3) continue;
      take_step(unbroken, ranks);
      run(ranks, [&](const Rank& rank) {
        ZeroModel model = model_in(format, 1, target());
        model.optimizer.distribute({.group = rank, .zero = {.stage = 1}});
        load(folder, {&model.optimizer});
        take_step(model, ranks);
        save(folder, {&model.optimizer});
      });
    }
    verify_checkpoint(folder);
    ZeroModel last = model_in(format, 2);
    load(folder, {&last.optimizer});
    EXPECT_TRUE(same(last.outcome(), unbroken.outcome()))
        << to_string(format.moments) << format.master_weights;
  }
}

TEST(LowPrecisionCheckpoints, EachFormatLoadsIntoEachOtherToNearest) {
  const std::array formats{Format{}, Format{Moments::bf16}, Format{Moments::eight_bit, false}};
  for (const Format& from : formats) {
    const Scratch folder;
    ZeroModel saved = model_in(from, 0);
    take_step(saved, 0);
    save(folder, {&saved.optimizer});
    for (const Format& to : formats) {
      ZeroModel model = model_in(to, 1);
      take_step(model, 1);
      load(folder, {&model.optimizer});
      // Codes are row-major, and the transposed weight's other moments are not.
      for (const std::size_t i : {0, 1, 3}) {
        const bool same_weight = i != 1 || from.master_weights == to.master_weights;
        const bool kept = to.master_weights || !from.master_weights;
        EXPECT_TRUE(near(model.read(model.optimizer.master(i)),
                         saved.read(saved.optimizer.master(i)), 0,
                         kept && same_weight ? 0 : 0x1P-8));
        const bool coded = to.moments == Moments::eight_bit && to != from;
        const bool cut = to.moments == Moments::bf16 && to != from;
        for (const std::size_t k : {0, 1}) {
          // Under the floor, a square is raised.
          EXPECT_TRUE(near(moment_of(model.optimizer, i, k), moment_of(saved.optimizer, i, k),
                           coded ? (k == 0 ? 1e-7 : 1e-12) : 0,
                           coded ? 0.0625 : (cut ? 0x1P-8 : 0)))
              << to_string(from.moments) << " to " << to_string(to.moments) << ", " << i << k;
        }
      }
    }
  }
}

TEST(LowPrecisionCheckpoints, CodesFollowTheirElementsIntoPartsThatCutAGroup) {
  const Scratch folder;
  const auto make = [](std::int64_t count, Moments moments, Param& p) {
    p = {"w", {cpu_target(), DType::float32, {count}}, {cpu_target(), DType::float32, {count}}};
    return Optimizer({{.parameters = {p}, .format = {moments}}}, {});
  };
  const Buffer none(cpu_target(), DType::float32, {0});
  Param p{"", none, none};
  Optimizer whole = make(100, Moments::eight_bit, p);
  p.gradient.upload(Random(1).spread(100, -8, 0));
  whole.step();
  save(folder, {&whole});
  for (const Moments moments : {Moments::fp32, Moments::eight_bit}) {
    run_ranks(2, [&](const Rank& rank) {
      const std::int64_t begin = 45 * rank->rank(), end = begin == 0 ? 45 : 100;
      Param own{"", none, none};
      Optimizer part = make(end - begin, moments, own);
      load(folder, {.optimizer = &part, .locations = {{0, slice(100, begin, end)}}, .group = rank});
      const Values all = moment_of(whole, 0, 1);
      // The squares of all scales lie on one grid, so new codes lose nothing here.
      EXPECT_TRUE(same(moment_of(part, 0, 1), {all.begin() + begin, all.begin() + end}));
    });
  }
}

TEST(LowPrecisionCheckpoints, ADamagedScaleIsFoundBeforeAnythingChanges) {
  const Scratch folder;
  ZeroModel model = model_in({Moments::eight_bit}, 0);
  take_step(model, 0);
  save(folder, {&model.optimizer});
  take_step(model, 1);
  const Values before = model.outcome();

  const Path file = folder / inspect_checkpoint(folder).files.at(0).name;
  std::string bytes = read_file(file);
  const std::size_t start =
      checkpoint::read_header(*checkpoint::Volume::at(folder), file.filename(), bytes.size())
          .size();
  for (const auto& [key, array] : checkpoint::parse_header(bytes, bytes.size(), file).arrays) {
    if (contains(key, {"gapped", "exp_avg_sq_scales"})) bytes[start + array.offset] ^= 16;
  }
  write_file(file, bytes);
  const std::vector<std::string> words{"damaged", "exp_avg_sq_scales", "gapped"};
  EXPECT_TRUE(contains(error_from<CheckpointError>([&] { verify_checkpoint(folder); }), words));
  EXPECT_TRUE(
      contains(error_from<CheckpointError>([&] { load(folder, {&model.optimizer}); }), words));
  EXPECT_TRUE(same(model.outcome(), before));
}

}  // namespace
}  // namespace halfstep::test
