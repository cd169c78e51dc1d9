#include <halfstep/checkpoint.h>
#include <nanobind/stl/unique_ptr.h>

#include <cstdio>
#include <cstdlib>

#include "backend/cpu/threads.h"
#include "bindings.h"
#include "engine.h"
#include "store.h"

namespace halfstep::python {
namespace {

/// A saved group as a tuple of its settings and its notes.
nb::object as_pair(const std::optional<SavedGroup>& group) {
  if (!group) return nb::none();
  return nb::make_tuple(as_group(math::rule_named(group->rule), group->hyperparameters),
                        group->notes);
}

void call_with(const nb::callable& accept, const Loaded& loaded) {
  nb::list groups;
  for (const auto& group : loaded.groups) groups.append(as_pair(group));
  nb::list extra;
  nb::list state;
  for (const ExtraTensor& e : loaded.extra) {
    if (e.kind == TensorKind::state) {
      state.append(nb::make_tuple(e.name, e.instance, to_torch(e.tensor), e.stored_as, e.notes));
    } else {
      const auto saver = e.per_rank ? std::optional(e.rank) : std::nullopt;
      extra.append(nb::make_tuple(e.name, to_torch(e.tensor), e.stored_as, saver));
    }
  }
  accept(loaded.ranks, groups, extra, state, loaded.unmatched);
}

/// Runs `call` under the GIL, and turns an ordinary exception into one that all ranks can hear.
template <class Call>
void call_back(const Call& call) {
  const nb::gil_scoped_acquire gil;
  try {
    call();
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    throw CheckpointError(nb::cast<std::string>(nb::str(error.value())));
  }
}

/// Its thread may be waiting for the GIL, to call a store.
struct PythonSave {
  std::unique_ptr<BackgroundSave> save;

  explicit PythonSave(std::unique_ptr<BackgroundSave> started) : save(std::move(started)) {}
  PythonSave(const PythonSave&) = delete;
  PythonSave& operator=(const PythonSave&) = delete;
  ~PythonSave() {
    const nb::gil_scoped_release release;
    save.reset();
  }
};

nb::bytes path_as_bytes(const std::filesystem::path& path) { return nb::bytes(path.c_str()); }

/// Python's own exit handlers cannot change the exit status. This one runs after all of them.
void fail_at_exit() {
  Py_AtExit([] {
    std::fflush(nullptr);
    std::_Exit(EXIT_FAILURE);
  });
}

/// The caller keeps the engine alive.
class TorchContents {
 public:
  TorchContents(Engine* engine, bool has_model, std::shared_ptr<Communicator> group, int pool)
      : engine_(engine),
        contents_{.optimizer = engine == nullptr ? nullptr : &engine->optimizer(),
                  .has_model = has_model,
                  .group = std::move(group),
                  .threads = cpu::step_threads(pool)} {}

  void add_location(std::size_t parameter, Placement placement,
                    std::optional<std::pair<i64, i64>> elements, std::vector<std::string> aliases,
                    bool frozen, bool complex) {
    contents_.locations.push_back(
        {parameter, std::move(placement), {}, std::move(aliases), frozen, complex});
    if (elements) contents_.locations.back().elements = Range{elements->first, elements->second};
  }

  void add_tensor(const Placement& placement, nb::handle tensor, const std::string& kind,
                  std::string stored_as, std::vector<std::string> aliases, bool per_rank,
                  bool frozen, std::string notes) {
    kept_.push_back(nb::borrow(tensor));
    contents_.tensors.push_back({placement, reader_.view_of(tensor, "'", placement.name, "'"),
                                 kind == "weight"   ? TensorKind::weight
                                 : kind == "buffer" ? TensorKind::buffer
                                 : kind == "state"  ? TensorKind::state
                                                    : TensorKind::extra,
                                 std::move(stored_as), std::move(aliases), per_rank, frozen,
                                 std::move(notes)});
  }

  /// Returns the name and instance under which the load hands the state back.
  std::pair<std::string, i64> ask_for_state(const Placement& placement) {
    contents_.tensors.push_back(
        {.placement = placement, .tensor = {}, .kind = TensorKind::state, .hand_back = true});
    return {placement.name, placement.instance};
  }

  void set_stream(const nb::int_& stream) { contents_.stream = as_stream(stream); }

  std::unique_ptr<PythonSave> save(const nb::bytes& path, nb::handle store, bool moments,
                                   bool frozen, std::vector<std::string> notes, bool wait) {
    const SaveOptions options{moments, std::move(notes), frozen};
    const std::string folder = as_text(path);
    contents_.store = as_store(store);
    std::unique_ptr<BackgroundSave> started;
    without_gil([&] {
      if (wait) halfstep::save(folder, contents_, options);
      if (!wait) started = std::make_unique<BackgroundSave>(folder, contents_, options);
    });
    return wait ? nullptr : std::make_unique<PythonSave>(std::move(started));
  }

  /// `add_state(version, states)` may add tensors for state that only the checkpoint tells of.
  void load(const nb::bytes& path, nb::handle store, bool moments, bool strict,
            bool all_ranks_extra, const std::optional<nb::callable>& add_state,
            const nb::callable& accept) {
    LoadOptions options{.moments = moments, .strict = strict, .all_ranks_extra = all_ranks_extra};
    options.accept = [&](const Loaded& loaded) { call_back([&] { call_with(accept, loaded); }); };
    const auto more_tensors = [&](const CheckpointSummary& summary) {
      auto states = summary.tensors;
      std::erase_if(states, [](const auto& tensor) { return tensor.kind != TensorKind::state; });
      contents_.tensors.clear();  // The load has listed them.
      call_back([&] {
        add_state.value()(summary.format_version,
                          as_tuples(states, &TensorSummary::name, &TensorSummary::rank,
                                    &TensorSummary::dtype, &TensorSummary::notes));
      });
      return contents_.tensors;
    };
    if (add_state) options.more_tensors = more_tensors;
    const std::string folder = as_text(path);
    contents_.store = as_store(store);
    without_gil([&] { halfstep::load(folder, contents_, options); });
    has_loaded = true;
  }

  nb::list gather_masters(bool averages, std::optional<int> rank) {
    std::vector<WholeTensor> found;
    without_gil([&] { found = halfstep::gather_masters(contents_, {averages, rank}); });
    nb::list tensors;
    for (const auto& [name, tensor, stored_as, aliases, complex] : found) {
      tensors.append(nb::make_tuple(name, aliases, to_torch(tensor), stored_as, complex));
    }
    return tensors;
  }

  std::string set_masters(
      const std::vector<std::tuple<std::string, nb::object, std::string>>& given, bool strict) {
    std::vector<WholeTensor> tensors;
    tensors.reserve(given.size());
    for (const auto& [name, tensor, stored_as] : given) {
      tensors.push_back({name, {reader_.view_of(tensor, "'", name, "'"), nullptr}, stored_as});
    }
    std::string unmatched;
    without_gil([&] { unmatched = halfstep::set_masters(contents_, tensors, strict); });
    has_loaded = true;
    return unmatched;
  }

  bool has_loaded = false;

 private:
  template <class Work>
  void without_gil(const Work& work) {
    if (engine_ != nullptr) return engine_->without_gil([&](Optimizer& /*core*/) { work(); });
    const nb::gil_scoped_release release;
    work();
  }

  Engine* engine_;
  Contents contents_;
  TensorReader reader_;
  std::vector<nb::object> kept_;
};

}  // namespace

void bind_checkpoint(nb::module_& module) {
  const auto unlocked = nb::call_guard<nb::gil_scoped_release>();
  module.def("fail_at_exit", &fail_at_exit);
  nb::class_<CheckpointSeries>(module, "CheckpointSeries")
      .def(
          "__init__",
          [](CheckpointSeries* self, const nb::bytes& root, i64 keep, nb::handle store) {
            new (self) CheckpointSeries(as_text(root), keep, as_store(store));
          },
          "root"_a, "keep"_a, "store"_a.none())
      .def("folder_for", [](const CheckpointSeries& self,
                            i64 step) { return path_as_bytes(self.folder_for(step)); })
      .def("latest",
           [](const CheckpointSeries& self) { return path_as_bytes(self.latest().value_or("")); })
      .def("remove_old", &CheckpointSeries::remove_old, unlocked);
  nb::class_<PythonSave>(module, "BackgroundSave")
      .def("done", [](const PythonSave& self) { return self.save->done(); })
      .def(
          "wait", [](const PythonSave& self) { self.save->wait(); }, unlocked)
      .def("finish", [](const PythonSave& self) { self.save->finish(); }, unlocked);
  nb::class_<TorchContents>(module, "Contents")
      .def(nb::init<Engine*, bool, std::shared_ptr<Communicator>, int>(), "engine"_a.none(),
           "has_model"_a, "group"_a, "threads"_a)
      .def("add_location", &TorchContents::add_location)
      .def("add_tensor", &TorchContents::add_tensor)
      .def("set_stream", &TorchContents::set_stream)
      .def("ask_for_state", &TorchContents::ask_for_state)
      .def("save", &TorchContents::save, "path"_a, "store"_a.none(), "moments"_a, "frozen"_a,
           "notes"_a, "wait"_a)
      .def("load", &TorchContents::load, "path"_a, "store"_a.none(), "moments"_a, "strict"_a,
           "all_ranks_extra"_a, "add_state"_a.none(), "accept"_a)
      .def("gather_masters", &TorchContents::gather_masters, "averages"_a, "rank"_a.none())
      .def("set_masters", &TorchContents::set_masters)
      .def_ro("has_loaded", &TorchContents::has_loaded);
}

}  // namespace halfstep::python
