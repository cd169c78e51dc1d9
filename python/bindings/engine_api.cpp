// What Python sees of the engine. python/halfstep/_native.pyi gives the types.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <array>

#include "backend/cpu/threads.h"
#include "bindings.h"
#include "engine.h"
#include "math/lean.h"
#include "step/stepper.h"

namespace halfstep::python {
namespace {

using namespace nb::literals;
using std::optional;
using std::size_t;

void construct(Engine* self, const std::vector<GroupSpec>& groups, nb::handle loss_scale,
               optional<double> max_grad_norm, double norm_type, bool clip_per_group,
               optional<std::int64_t> max_skipped_steps, bool offload, const std::string& rule,
               std::int64_t seed, const optional<SpikeGuard>& skip_spikes,
               const nb::bytes& log_path, std::int64_t log_tensors_every, bool sums_in_fp32) {
  Options options{.rule = rule,
                  .max_grad_norm = max_grad_norm,
                  .norm_type = norm_type,
                  .clip_per_group = clip_per_group,
                  .max_skipped_steps = max_skipped_steps,
                  .offload = offload,
                  .seed = static_cast<std::uint64_t>(seed),
                  .allocator = allocate_from_torch,
                  .skip_spikes = skip_spikes,
                  .log_path = as_text(log_path),
                  .log_tensors_every = log_tensors_every};
  if (nb::isinstance<DynamicLossScale>(loss_scale)) {
    options.loss_scale = nb::cast<std::shared_ptr<DynamicLossScale>>(loss_scale);
  } else if (!loss_scale.is_none()) {
    options.loss_scale = nb::cast<double>(loss_scale);
  }
  new (self) Engine(groups, std::move(options), sums_in_fp32);
}

nb::dict as_dict(const Report& report) {
  nb::dict dict;
  dict["step"] = report.step;
  dict["skipped"] = report.skipped;
  dict["reason"] = report.skipped ? nb::cast(to_string(report.reason)) : nb::none();
  dict["grad_norm"] = report.grad_norm;
  dict["clip_coef"] = report.clip_coef;
  dict["loss_scale"] = report.loss_scale;
  dict["next_loss_scale"] = report.next_loss_scale;
  dict["threads"] = report.threads;
  nb::list groups;
  for (const auto& g : report.groups)
    groups.append(nb::make_tuple(g.name, g.grad_norm, g.clip_coef));
  dict["groups"] = groups;
  nb::list non_finite;
  for (const auto& t : report.non_finite) {
    non_finite.append(nb::make_tuple(t.name, t.rank, t.nans, t.infs, t.too_large));
  }
  dict["non_finite"] = non_finite;
  dict["spike_limit"] = nb::cast(report.spike_limit);
  nb::list grown;
  for (const auto& t : report.grown) grown.append(nb::make_tuple(t.name, t.norm, t.usual));
  dict["grown"] = grown;
  nb::list mismatches;
  for (const auto& m : report.mismatches)
    mismatches.append(nb::make_tuple(m.name, m.label, m.ranks));
  dict["mismatches"] = mismatches;
  nb::dict timings;
  timings["prepare"] = report.timings.prepare;
  timings["measure"] = report.timings.measure;
  timings["combine"] = report.timings.combine;
  timings["decide"] = report.timings.decide;
  timings["update"] = report.timings.update;
  dict["timings"] = timings;
  return dict;
}

void bind_values(nb::module_& module) {
  nb::class_<Hyperparameters>(module, "Hyperparameters")
      .def(
          "__init__",
          [](Hyperparameters* self, double lr, double beta1, double beta2, double eps,
             double weight_decay, bool maximize, bool amsgrad, bool coupled_decay, double momentum,
             double dampening, bool nesterov) {
            validate(*new (self)
                         Hyperparameters{lr, beta1, beta2, eps, weight_decay, maximize, amsgrad,
                                         coupled_decay, momentum, dampening, nesterov});
          },
          "lr"_a = 0.0, "beta1"_a = 0.0, "beta2"_a = 0.0, "eps"_a = 0.0, "weight_decay"_a = 0.0,
          "maximize"_a = false, "amsgrad"_a = false, "coupled_decay"_a = false, "momentum"_a = 0.0,
          "dampening"_a = 0.0, "nesterov"_a = false);
  module.def("moment_names", &moment_names);
  nb::class_<Format>(module, "Format")
      .def("__init__", [](Format* self, const std::string& moments, bool master_weights) {
        new (self) Format{moments_named(moments), master_weights};
      });
  module.attr("CODES_PER_SCALE") = math::kGroup;
  module.def("recode", [](const std::string& rule, size_t moment, nb::handle codes,
                          nb::handle scales, nb::handle values, bool to_codes) {
    TensorReader reader;
    const TensorView code_view = reader.view(codes);
    const TensorView scale_view = reader.view(scales);
    (to_codes ? encode_moment : decode_moment)(rule, moment, code_view, scale_view,
                                               reader.view(values));
  });

  nb::class_<StepOptions>(module, "StepOptions")
      .def(
          "__init__",
          [](StepOptions* self, double multiplier, int pool, optional<double> outer_scale,
             bool overflowed) {
            new (self) StepOptions{multiplier, cpu::step_threads(pool), outer_scale, overflowed};
          },
          "grad_multiplier"_a, "threads"_a, "outer_scale"_a = nb::none(), "overflowed"_a = false);

  nb::class_<SpikeGuard>(module, "SpikeGuard")
      .def("__init__", [](SpikeGuard* self, double sigmas, double min_ratio, std::int64_t window,
                          std::int64_t armed_after, std::int64_t patience) {
        validate(*new (self) SpikeGuard{sigmas, min_ratio, window, armed_after, patience});
      });

  nb::class_<RunState>(module, "RunState")
      .def(
          "__init__",
          [](RunState* self, std::int64_t steps, std::int64_t hopeless_skips,
             const optional<DynamicLossScale>& scale, optional<double> pinned,
             std::vector<double> norms, std::int64_t spikes, optional<std::uint64_t> seed) {
            const RunState state{steps, hopeless_skips, scale, pinned, std::move(norms), spikes,
                                 seed};
            validate(state);
            new (self) RunState(state);
          },
          "steps"_a, "hopeless_skips"_a, "loss_scale"_a.none(), "loss_scale_override"_a.none(),
          "recent_norms"_a = std::vector<double>(), "spikes_in_a_row"_a = 0, "seed"_a = nb::none())
      .def_ro("seed", &RunState::seed)
      .def_ro("recent_norms", &RunState::recent_norms)
      .def_ro("spikes_in_a_row", &RunState::spikes_in_a_row)
      .def_ro("steps", &RunState::steps)
      .def_ro("hopeless_skips", &RunState::hopeless_skips)
      .def_ro("loss_scale", &RunState::loss_scale, nb::rv_policy::copy)
      .def_ro("loss_scale_override", &RunState::loss_scale_override);

  nb::class_<MemoryUse>(module, "MemoryUse")
      .def_ro("mean_gradients", &MemoryUse::mean_gradients)
      .def_ro("masters", &MemoryUse::masters)
      .def_ro("moments", &MemoryUse::moments)
      .def_ro("buffers", &MemoryUse::buffers);
}

/// A method of the C++ optimizer as one of the engine.
template <class Result, class... Args>
auto forward(Result (Optimizer::*method)(Args...)) {
  return [method](Engine& engine, Args... args) { return (engine.optimizer().*method)(args...); };
}

void bind_zero(nb::class_<Engine>& engine) {
  engine
      .def("gradient_ready",
           [](Engine& self, size_t index, nb::object gradient, int pool) {
             self.gradient_ready(index, std::move(gradient), cpu::step_threads(pool));
           })
      .def("end_backward",
           [](Engine& self, int pool, const std::vector<size_t>& missing) {
             return self.unlocked([&](Optimizer& core) {
               return core.end_backward(cpu::step_threads(pool), missing);
             });
           })
      .def("take_sent", &Engine::take_sent)
      .def("forget_announced", &Engine::forget_announced, "index"_a = nb::none())
      .def("edit_sent_gradient", forward(&Optimizer::edit_sent_gradient), "index"_a,
           "factor"_a.none())
      .def("discard_gradients", forward(&Optimizer::discard_gradients))
      .def("holds_gradients", [](Engine& self) { return self.optimizer().holds_gradients(); })
      .def("wait", &Engine::wait, "index"_a.none())
      .def("shard",
           [](Engine& self, size_t i) -> nb::object {
             const auto range = self.optimizer().shard(i);
             if (!range) return nb::none();
             return nb::make_tuple(range->begin, range->end, self.optimizer().state_strides(i));
           })
      .def("owners",
           [](Engine& self, size_t i) {
             nb::list owners;
             for (const auto& [rank, range] : self.optimizer().owners(i)) {
               owners.append(nb::make_tuple(rank, range.begin, range.end));
             }
             return owners;
           })
      .def("shard_signature", [](Engine& self) { return self.optimizer().shard_signature(); })
      .def("whole_state", [](Engine& self, size_t i) {
        const auto state = self.optimizer().whole_state(i);
        return self.as_entry(i, state ? &*state : nullptr);
      });
}

void bind_gradients(nb::class_<Engine>& engine) {
  engine.def("set_gradient_factors", forward(&Optimizer::set_gradient_factors))
      .def("gradient_factors", [](Engine& self) { return self.optimizer().gradient_factors(); })
      .def("is_averaged", [](Engine& self, size_t i) { return self.optimizer().is_averaged(i); })
      .def("mean_norms",
           [](Engine& self, double norm_type, int pool) {
             return self.unlocked([&](Optimizer& core) {
               return core.mean_norms(norm_type, cpu::step_threads(pool));
             });
           })
      .def("mean_gradient",
           [](Engine& self, size_t i, bool to_edit, int pool) {
             const auto mean = self.unlocked([&](Optimizer& core) {
               return core.mean_gradient(i, to_edit, cpu::step_threads(pool));
             });
             return mean ? to_torch(*mean) : nb::none();
           })
      .def("wait_for_others",
           [](Engine& self) {
             self.unlocked([](Optimizer& core) {
               stepper_of(core).ask(0, [](Meeting& meeting) { meeting.wait_for_others(); });
             });
           })
      .def("expect_float16", forward(&Optimizer::expect_float16))
      .def("scale_is_undecided",
           [](Engine& self) { return stepper_of(self.optimizer()).scaling.undecided(); })
      .def("scale_epoch",
           [](Engine& self) {
             Stepper& stepper = stepper_of(self.optimizer());
             stepper.scaling.apply(*stepper.backend);
             return stepper.scaling.scales() ? optional(stepper.scaling.epoch()) : std::nullopt;
           })
      .def("live_scale", [](Engine& self) {
        return to_torch(stepper_of(self.optimizer()).backend->loss_scale());
      });
}

void bind_log(nb::class_<Engine>& engine) {
  engine.def("open_log", forward(&Optimizer::open_log))
      .def("log_stragglers", forward(&Optimizer::log_stragglers))
      .def("flush_log", forward(&Optimizer::flush_log))
      .def("log",
           [](Engine& self, const std::vector<std::pair<std::string, nb::object>>& given) {
             TensorReader reader;
             std::vector<LogValue> values;
             for (const auto& [name, value] : given) {
               values.push_back({name, 0.0});
               if (nb::isinstance<nb::float_>(value)) {
                 values.back().value = nb::cast<double>(value);
               } else {
                 values.back().value = reader.view(value);
               }
             }
             self.optimizer().log(values);
           })
      .def("log_replicas",
           [](Engine& self,
              const std::vector<std::tuple<std::string, std::string, std::vector<int>>>& given) {
             std::vector<Mismatch> mismatches;
             mismatches.reserve(given.size());
             for (const auto& [name, label, ranks] : given)
               mismatches.push_back({name, label, ranks});
             self.optimizer().log_replicas(mismatches);
           });
}

}  // namespace

void bind_engine(nb::module_& module) {
  bind_values(module);
  static const std::array<PyType_Slot, 3> kSlots{{
      {Py_tp_traverse, reinterpret_cast<void*>(&Engine::traverse)},
      {Py_tp_clear, reinterpret_cast<void*>(&Engine::clear)},
      {0, nullptr},
  }};
  nb::class_<Engine> engine(module, "Engine", nb::type_slots(kSlots.data()));
  bind_zero(engine);
  bind_gradients(engine);
  bind_log(engine);
  engine
      .def("__init__", &construct, "groups"_a, "loss_scale"_a.none(),
           "max_grad_norm"_a = nb::none(), "norm_type"_a = 2.0, "clip_per_group"_a = false,
           "max_skipped_steps"_a = nb::none(), "offload"_a = false, "rule"_a = "adamw",
           "seed"_a = 0, "skip_spikes"_a = nb::none(), "log_path"_a = nb::bytes(""),
           "log_tensors_every"_a = 0, "sums_in_fp32"_a = false)
      .def("same_params", &Engine::same_params)
      .def("indirect_params", &Engine::indirect_params)
      .def("take_fresh", &Engine::take_fresh)
      .def("lr",
           [](Engine& self, size_t group) { return self.optimizer().hyperparameters(group).lr; })
      .def("distribute", &Engine::distribute, "group"_a, "data"_a.none(), "group_data"_a,
           "placements"_a, "zero"_a.none(), "broadcast_weights"_a = true)
      .def("knows_layout", [](Engine& self) { return self.optimizer().knows_layout(); })
      .def("abort_step",
           [](Engine& self, const std::string& message, bool bad_argument) {
             if (bad_argument) return self.optimizer().abort_step(ArgumentError(message));
             self.optimizer().abort_step(StepError(message));
           })
      .def("grad_norms",
           [](Engine& self, int pool) {
             return self.optimizer().grad_norms(cpu::step_threads(pool));
           })
      .def("clip_gradients",
           [](Engine& self, double max_norm, double norm_type, int pool,
              const std::vector<optional<double>>& known) {
             return self.optimizer().clip_gradients(max_norm, norm_type, cpu::step_threads(pool),
                                                    known);
           })
      .def("regroup", &Engine::regroup)
      .def("params", &Engine::params)
      .def("param", [](Engine& self, size_t i) { return self.params().at(i); })
      .def("size", [](Engine& self) { return self.params().size(); })
      .def("name", [](Engine& self, size_t i) { return self.optimizer().parameter(i).name; })
      .def("index_of", &Engine::index_of, "param"_a.none())
      .def("owns", &Engine::owns, "index"_a, "entry"_a.none())
      .def("matches", &Engine::matches)
      .def("state",
           [](Engine& self, size_t i) { return self.as_entry(i, self.optimizer().state(i)); })
      .def("make_state",
           [](Engine& self, const std::vector<size_t>& which) {
             self.optimizer().make_state(which);
           })
      .def("bind_weight", &Engine::bind_weight)
      .def("bind", &Engine::bind, "gradients"_a = nb::list())
      .def("set_hyperparameters", forward(&Optimizer::set_hyperparameters))
      .def("prepare", &Engine::prepare)
      .def("step", &Engine::step)
      .def("pending", [](Engine& self) { return self.optimizer().pending(); })
      .def("finish_step",
           [](Engine& self, int pool) {
             Optimizer& core = self.optimizer();
             self.without_gil([&] { core.finish_step(cpu::step_threads(pool)); });
           })
      .def("set_max_grad_norm", forward(&Optimizer::set_max_grad_norm), "norm"_a.none())
      .def("take_log", &Engine::take_log)
      .def("report",
           [](Engine& self) {
             const auto report = self.report();
             return report ? nb::object(as_dict(*report)) : nb::none();
           })
      .def("begin_backward",
           [](Engine& self) {
             const auto scale = self.optimizer().begin_backward_on_device();
             return scale ? to_torch(*scale) : nb::none();
           })
      .def("cuda_index",
           [](Engine& self) -> optional<int> {
             const Device device = self.optimizer().device();
             return device.type == DeviceType::cuda ? optional(device.index) : std::nullopt;
           })
      .def("set_stream",
           [](Engine& self, const nb::int_& stream) {
             self.optimizer().set_stream(as_stream(stream));
           })
      .def("set_lr_source", &Engine::set_lr_source, "group"_a, "lr"_a.none())
      .def("loss_scale", forward(&Optimizer::loss_scale))
      .def("override_loss_scale", forward(&Optimizer::override_loss_scale), "scale"_a.none())
      .def("run_state", forward(&Optimizer::run_state))
      .def("set_run_state", forward(&Optimizer::set_run_state))
      .def("master", [](Engine& self, size_t i) { return to_torch(self.optimizer().master(i)); })
      .def("refresh_masters", forward(&Optimizer::refresh_masters))
      .def("memory", [](Engine& self) { return self.optimizer().memory(); });
}

}  // namespace halfstep::python
