// The Python bindings of Engine.

#include <algorithm>
#include <array>

#include "backend/cpu/threads.h"
#include "bindings.h"
#include "core/text.h"
#include "engine.h"
#include "math/ema.h"
#include "math/low_precision.h"
#include "muon.h"

namespace halfstep::python {
namespace {

using std::optional;
using std::size_t;
using GivenScale = std::variant<double, std::shared_ptr<DynamicLossScale>>;

void construct(Engine* self, nb::handle host, const std::vector<GroupSpec>& groups,
               const optional<GivenScale>& loss_scale, optional<double> max_grad_norm,
               double norm_type, bool clip_per_group, optional<std::int64_t> max_skipped_steps,
               const optional<Offload>& offload, std::int64_t seed,
               const optional<SpikeGuard>& skip_spikes, const nb::bytes& log_path,
               std::int64_t log_tensors_every, const optional<Ema>& ema) {
  Options options{.max_grad_norm = max_grad_norm,
                  .norm_type = norm_type,
                  .clip_per_group = clip_per_group,
                  .max_skipped_steps = max_skipped_steps,
                  .offload = offload,
                  .seed = static_cast<std::uint64_t>(seed),
                  .allocator = allocate_from_torch,
                  .skip_spikes = skip_spikes,
                  .log_path = as_text(log_path),
                  .log_tensors_every = log_tensors_every,
                  .matrix_library = torch_matrix_library(),
                  .ema = ema};
  if (loss_scale) std::visit([&](const auto& scale) { options.loss_scale = scale; }, *loss_scale);
  new (self) Engine(host, groups, std::move(options));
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
  dict["groups"] = as_tuples(report.groups, &GroupReport::name, &GroupReport::grad_norm,
                             &GroupReport::clip_coef);
  dict["non_finite"] = as_tuples(report.non_finite, &NonFinite::name, &NonFinite::rank,
                                 &NonFinite::nans, &NonFinite::infs, &NonFinite::too_large);
  dict["spike_limit"] = nb::cast(report.spike_limit);
  dict["grown"] = as_tuples(report.grown, &Growth::name, &Growth::norm, &Growth::usual);
  dict["mismatches"] =
      as_tuples(report.mismatches, &Mismatch::name, &Mismatch::label, &Mismatch::ranks);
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

  nb::class_<SpikeGuard>(module, "SpikeGuard")
      .def("__init__", [](SpikeGuard* self, double sigmas, double min_ratio, std::int64_t window,
                          std::int64_t armed_after, std::int64_t patience) {
        validate(*new (self) SpikeGuard{sigmas, min_ratio, window, armed_after, patience});
      });

  nb::class_<Offload>(module, "Offload")
      .def("__init__", [](Offload* self, bool gradients, bool overlap, const nb::bytes& path,
                          std::int64_t window_bytes) {
        Offload offload{gradients, overlap, as_text(path), window_bytes};
        validate(offload);
        new (self) Offload(std::move(offload));
      });

  module.attr("AVERAGE") = math::kAverage;
  nb::class_<Ema>(module, "Ema")
      .def("__init__", [](Ema* self, double decay, bool warmup, std::int64_t every) {
        validate(*new (self) Ema{decay, warmup, every});
      });

  nb::class_<RunState>(module, "RunState")
      .def(
          "__init__",
          [](RunState* self, std::int64_t steps, std::int64_t hopeless_skips,
             const optional<DynamicLossScale>& scale, optional<double> pinned,
             std::vector<double> norms, std::int64_t spikes, optional<std::uint64_t> seed,
             std::int64_t ema_steps) {
            RunState state{steps,  hopeless_skips, scale,    pinned, std::move(norms),
                           spikes, seed,           ema_steps};
            validate(state);
            new (self) RunState(std::move(state));
          },
          "steps"_a, "hopeless_skips"_a, "loss_scale"_a, "loss_scale_override"_a,
          "recent_norms"_a = std::vector<double>(), "spikes_in_a_row"_a = 0, "seed"_a = nb::none(),
          "ema_steps"_a = 0)
      .def_ro("ema_steps", &RunState::ema_steps)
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
      .def_ro("averages", &MemoryUse::averages)
      .def_ro("buffers", &MemoryUse::buffers);
}

/// Counts the running calls of all engines, in which Python may run a finaliser. Guarded by the
/// GIL.
struct CountedCall {
  CountedCall() { ++running; }
  ~CountedCall() { --running; }
  CountedCall(const CountedCall&) = delete;
  CountedCall& operator=(const CountedCall&) = delete;

  static inline int running = 0;
};

/// Binds methods of Engine, each as a CountedCall.
struct Methods {
  template <class... Args>
  Methods& def(Args&&... args) {
    type.def(std::forward<Args>(args)..., nb::call_guard<CountedCall>());
    return *this;
  }

  nb::class_<Engine> type;
};

// Wraps an Optimizer method as an Engine method. Only non-const methods need the stream.

template <class Result, class... Args>
auto forward(Result (Optimizer::*method)(Args...)) {
  return [method](Engine& engine, Args... args) { return (engine.on_stream().*method)(args...); };
}

template <class Result, class... Args>
auto forward(Result (Optimizer::*method)(Args...) const) {
  return [method](Engine& engine, Args... args) { return (engine.optimizer().*method)(args...); };
}

using cpu::step_threads;  // Takes the size of torch's thread pool.

void bind_groups(Methods& engine) {
  engine
      .def("__init__", &construct, "host"_a, "groups"_a, "loss_scale"_a,
           "max_grad_norm"_a = nb::none(), "norm_type"_a = 2.0, "clip_per_group"_a = false,
           "max_skipped_steps"_a = nb::none(), "offload"_a = nb::none(), "seed"_a = 0,
           "skip_spikes"_a = nb::none(), "log_path"_a = nb::bytes(""), "log_tensors_every"_a = 0,
           "ema"_a = nb::none())
      .def("regroup", &Engine::regroup)
      .def("matches", [](Engine& self, const nb::list& groups,
                         const nb::dict& state) { return self.matches(groups, state, 1); })
      .def("read_settings",
           [](Engine& self, const nb::list& groups) {
             self.on_stream();
             self.read_settings(groups);
           })
      .def("distribute", &Engine::distribute)
      .def("knows_layout", forward(&Optimizer::knows_layout))
      .def("params", [](Engine& self) { return self.tensors().params(); })
      .def("size", forward(&Optimizer::size))
      .def("name", [](Engine& self, size_t i) { return self.optimizer().parameter(i).name; })
      .def(
          "index_of", [](Engine& self, nb::handle param) { return self.tensors().index_of(param); },
          "param"_a.none())
      .def("cuda_index", [](Engine& self) -> optional<int> {
        const Device device = self.optimizer().device();
        return device.type == DeviceType::cuda ? optional(device.index) : std::nullopt;
      });
}

void bind_step(Methods& engine) {
  engine.def("step", &Engine::step)
      .def("abort_step",
           [](Engine& self, const std::string& message, bool bad_argument) {
             if (bad_argument) return self.on_stream().abort_step(ArgumentError(message));
             self.on_stream().abort_step(StepError(message));
           })
      .def("bind",
           [](Engine& self, const GivenGradients& gradients) {
             self.on_stream();
             const auto bound = self.bind(gradients);
             return bound ? optional(bound->gradients) : std::nullopt;
           })
      .def("bind_weight",
           [](Engine& self, size_t i) { return self.tensors().bind_weight(self.on_stream(), i); })
      .def("grad_norms",
           [](Engine& self, int pool) { return self.on_stream().grad_norms(step_threads(pool)); })
      .def("clip_gradients",
           [](Engine& self, double max_norm, double norm_type, int pool,
              const std::vector<optional<double>>& known) {
             return self.on_stream().clip_gradients(max_norm, norm_type, step_threads(pool), known);
           })
      .def("set_max_grad_norm", forward(&Optimizer::set_max_grad_norm))
      .def("report", [](Engine& self) {
        const auto report = self.report();
        return report ? optional(as_dict(*report)) : std::nullopt;
      });
}

void bind_scale(Methods& engine) {
  engine
      .def("begin_backward",
           [](Engine& self) { std::ignore = self.on_stream().begin_backward_on_device(); })
      .def("expect_float16", forward(&Optimizer::expect_float16))
      .def("scale_is_undecided",
           [](Engine& self) { return self.on_stream().loss_scale_status().undecided; })
      .def("scale_epoch", [](Engine& self) { return self.on_stream().loss_scale_status().epoch; })
      .def("live_scale",
           [](Engine& self) { return to_torch(self.on_stream().loss_scale_on_device()); })
      .def("loss_scale", forward(&Optimizer::loss_scale))
      .def("override_loss_scale", forward(&Optimizer::override_loss_scale));
}

void bind_state(Methods& engine) {
  engine
      .def(
          "owns",
          [](Engine& self, size_t i, nb::handle entry) {
            self.optimizer();
            return self.states().owns(i, entry);
          },
          "index"_a, "entry"_a.none())
      .def("state", [](Engine& self,
                       size_t i) { return self.states().as_entry(i, self.optimizer().state(i)); })
      .def("whole_state",
           [](Engine& self, size_t i) {
             const auto state = self.on_stream().whole_state(i);
             return self.states().as_entry(i, state ? &*state : nullptr);
           })
      .def("make_state",
           [](Engine& self, const std::vector<size_t>& indices) {
             self.on_stream().make_state(indices);
           })
      .def("keep_spare_moments",
           [](Engine& self, const std::vector<size_t>& indices, bool keep) {
             self.on_stream().keep_spare_moments(indices, keep);
           })
      .def("start_averages",
           [](Engine& self, const std::vector<size_t>& indices) {
             self.on_stream().start_averages(indices);
           })
      .def("average",
           [](Engine& self, size_t i) {
             const auto average = self.on_stream().average(i);
             return average ? self.states().as_array(i, *average, false) : nb::none();
           })
      .def("ema_rate", [](Engine& self) { return to_torch(self.on_stream().ema_rate_on_device()); })
      .def("pending_gradient",
           [](Engine& self, size_t i) {
             const ParameterState* state = self.optimizer().state(i);
             require(state != nullptr && state->gradient, "Parameter ", i, " is not pending.");
             return self.states().as_array(i, *state->gradient,
                                           self.optimizer().shard(i).has_value());
           })
      .def("group",
           [](Engine& self, size_t g) {
             const Optimizer& core = self.optimizer();
             return as_group(math::rule_named(core.rule(g)), core.hyperparameters(g));
           })
      .def("run_state", forward(&Optimizer::run_state))
      .def("set_run_state", forward(&Optimizer::set_run_state))
      .def("master", [](Engine& self, size_t i) { return to_torch(self.on_stream().master(i)); })
      .def("refresh_masters", forward(&Optimizer::refresh_masters))
      .def("memory", forward(&Optimizer::memory));
}

void bind_means(Methods& engine) {
  engine.def("gradient_factors", forward(&Optimizer::gradient_factors))
      .def("is_averaged", forward(&Optimizer::is_averaged))
      .def("mean_norms",
           [](Engine& self, double norm_type, int pool) {
             return self.without_gil(&Optimizer::mean_norms, norm_type, step_threads(pool));
           })
      .def("mean_gradient",
           [](Engine& self, size_t i, bool to_edit, int pool) {
             const auto mean =
                 self.without_gil(&Optimizer::mean_gradient, i, to_edit, step_threads(pool));
             return mean ? optional(to_torch(*mean)) : std::nullopt;
           })
      .def("wait_for_others", [](Engine& self) { self.without_gil(&Optimizer::wait_for_others); });
}

void bind_zero(Methods& engine) {
  engine.def("gradient_ready", &Engine::gradient_ready)
      .def("end_backward",
           [](Engine& self, int pool, const std::vector<size_t>& missing) {
             return self.without_gil(&Optimizer::end_backward, step_threads(pool), missing);
           })
      .def("take_sent", &Engine::take_sent)
      .def("forget_announced", &Engine::forget_announced, "index"_a = nb::none())
      .def("edit_sent_gradient", forward(&Optimizer::edit_sent_gradient))
      .def("note_gradient_replaced", forward(&Optimizer::note_gradient_replaced))
      .def("discard_gradients", forward(&Optimizer::discard_gradients))
      .def("holds_gradients", forward(&Optimizer::holds_gradients))
      .def("wait", [](Engine& self, optional<size_t> i) { self.without_gil(&Optimizer::wait, i); })
      .def("shard",
           [](Engine& self, size_t i) {
             const auto range = self.optimizer().shard(i);
             return range ? optional(std::tuple(range->begin, range->end,
                                                self.optimizer().state_strides(i)))
                          : std::nullopt;
           })
      .def("owners",
           [](Engine& self, size_t i) {
             std::vector<std::tuple<int, i64, i64>> owners;
             for (const auto& [rank, range] : self.optimizer().owners(i))
               owners.emplace_back(rank, range.begin, range.end);
             return owners;
           })
      .def("shard_signature", forward(&Optimizer::shard_signature));
}

void bind_offload(Methods& engine) {
  engine.def("offload_gradient", &Engine::offload_gradient)
      .def("wait_for_gradients",
           [](Engine& self) { self.without_gil(&Optimizer::wait_for_gradients); })
      .def("reserve_state", forward(&Optimizer::reserve_state))
      .def("check_intact", forward(&Optimizer::check_intact))
      .def("mark_restored", forward(&Optimizer::mark_restored))
      .def("sleep",
           [](Engine& self, const nb::bytes& path) { self.on_stream().sleep(as_text(path)); })
      .def("wake", forward(&Optimizer::wake));
}

void bind_log(Methods& engine) {
  engine.def("open_log", forward(&Optimizer::open_log))
      .def("take_log", &Engine::take_log)
      .def("log_stragglers", forward(&Optimizer::log_stragglers))
      .def("flush_log", forward(&Optimizer::flush_log))
      .def("log",
           [](Engine& self, const std::vector<std::pair<std::string, nb::object>>& given) {
             TensorReader reader;
             std::vector<LogValue> values;
             for (const auto& [name, value] : given) {
               if (nb::isinstance<nb::float_>(value)) {
                 values.push_back({name, nb::cast<double>(value)});
               } else {
                 values.push_back({name, reader.view(value)});
               }
             }
             self.on_stream().log(values);
           })
      .def("log_replicas",
           [](Engine& self,
              const std::vector<std::tuple<std::string, std::string, std::vector<int>>>& given) {
             std::vector<Mismatch> mismatches;
             mismatches.reserve(given.size());
             for (const auto& [name, label, ranks] : given)
               mismatches.push_back({name, label, ranks});
             self.on_stream().log_replicas(mismatches);
           });
}

/// Whether the sequences `parts` hold, one after another, the very objects of `whole`. A loop in
/// Python would touch each object, to count its references.
bool joins_to(const nb::list& parts, const nb::list& whole) {
  size_t next = 0;
  for (const nb::handle part : parts) {
    const auto fast = nb::steal(PySequence_Fast(part.ptr(), "A group's params must be a list."));
    if (!fast.is_valid()) nb::raise_python_error();
    const auto items = PyList_CheckExact(fast.ptr()) ? nb::borrow<nb::list>(fast) : nb::list(fast);
    if (next + items.size() > whole.size()) return false;
    for (size_t i = 0; i < items.size(); ++i) {
      if (list_item(items, i) != list_item(whole, next++)) return false;
    }
  }
  return next == whole.size();
}

}  // namespace

void bind_engine(nb::module_& module) {
  module.def("joins_to", &joins_to);
  nb::class_<TensorMemory>(module, "TensorMemory")
      .def(nb::init<nb::handle>())
      .def("is_known", &TensorMemory::is_known);
  bind_values(module);
  static const std::array<PyType_Slot, 3> kSlots{{
      {Py_tp_traverse, reinterpret_cast<void*>(&Engine::traverse)},
      {Py_tp_clear, reinterpret_cast<void*>(&Engine::clear)},
      {0, nullptr},
  }};
  Methods engine{nb::class_<Engine>(module, "Engine", nb::type_slots(kSlots.data()))};
  module.def("is_in_engine_call", [] { return CountedCall::running > 0; });
  for (const auto bind : {bind_groups, bind_step, bind_scale, bind_state, bind_means, bind_zero,
                          bind_offload, bind_log})
    bind(engine);
}

}  // namespace halfstep::python
