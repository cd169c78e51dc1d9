#include <halfstep/checkpoint.h>

#include <cstdio>
#include <cstdlib>

#include "backend/cpu/threads.h"
#include "bindings.h"
#include "engine.h"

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
  for (const auto& [name, tensor, stored_as, per_rank, rank] : loaded.extra) {
    const auto saver = per_rank ? std::optional(rank) : std::nullopt;
    extra.append(nb::make_tuple(name, to_torch(tensor), stored_as, saver));
  }
  accept(loaded.ranks, groups, extra, loaded.unmatched);
}

/// The names, shapes and types of what a wrapped optimizer has saved.
nb::list saved_state(const nb::bytes& path) {
  auto tensors = inspect_checkpoint(as_text(path)).tensors;
  std::erase_if(tensors, [](const auto& tensor) { return tensor.kind != TensorKind::state; });
  return as_tuples(tensors, &TensorSummary::name, &TensorSummary::rank, &TensorSummary::shape,
                   &TensorSummary::dtype);
}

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
                    std::optional<std::pair<i64, i64>> elements, std::vector<std::string> aliases) {
    contents_.locations.push_back({parameter, std::move(placement), {}, std::move(aliases)});
    if (elements) contents_.locations.back().elements = Range{elements->first, elements->second};
  }

  void add_tensor(const Placement& placement, nb::handle tensor, const std::string& kind,
                  std::string stored_as, std::vector<std::string> aliases, bool per_rank) {
    kept_.push_back(nb::borrow(tensor));
    contents_.tensors.push_back({placement, reader_.view_of(tensor, "'", placement.name, "'"),
                                 kind == "weight"   ? TensorKind::weight
                                 : kind == "buffer" ? TensorKind::buffer
                                 : kind == "state"  ? TensorKind::state
                                                    : TensorKind::extra,
                                 std::move(stored_as), std::move(aliases), per_rank});
  }

  void set_stream(const nb::int_& stream) { contents_.stream = as_stream(stream); }

  std::optional<BackgroundSave> save(const nb::bytes& path, bool moments,
                                     std::vector<std::string> notes, bool wait) {
    const SaveOptions options{moments, std::move(notes)};
    const std::string folder = as_text(path);
    std::optional<BackgroundSave> started;
    without_gil([&] {
      if (wait) halfstep::save(folder, contents_, options);
      if (!wait) started.emplace(folder, contents_, options);
    });
    return started;
  }

  void load(const nb::bytes& path, bool moments, bool strict, bool all_ranks_extra,
            const nb::callable& accept) {
    const auto ask = [&](const Loaded& loaded) {
      const nb::gil_scoped_acquire gil;
      try {
        call_with(accept, loaded);
      } catch (const nb::python_error& error) {
        if (!error.matches(PyExc_Exception)) throw;
        throw CheckpointError(nb::cast<std::string>(nb::str(error.value())));
      }
    };
    const std::string folder = as_text(path);
    without_gil(
        [&] { halfstep::load(folder, contents_, {moments, strict, ask, all_ranks_extra}); });
    has_loaded = true;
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
  module.def("saved_state", &saved_state);
  module.def("fail_at_exit", &fail_at_exit);
  nb::class_<CheckpointSeries>(module, "CheckpointSeries")
      .def("__init__", [](CheckpointSeries* self, const nb::bytes& root,
                          i64 keep) { new (self) CheckpointSeries(as_text(root), keep); })
      .def("folder_for", [](const CheckpointSeries& self,
                            i64 step) { return path_as_bytes(self.folder_for(step)); })
      .def("latest",
           [](const CheckpointSeries& self) { return path_as_bytes(self.latest().value_or("")); })
      .def("remove_old", &CheckpointSeries::remove_old, nb::call_guard<nb::gil_scoped_release>());
  nb::class_<BackgroundSave>(module, "BackgroundSave")
      .def("done", &BackgroundSave::done)
      .def("wait", &BackgroundSave::wait, nb::call_guard<nb::gil_scoped_release>())
      .def("finish", &BackgroundSave::finish, nb::call_guard<nb::gil_scoped_release>());
  nb::class_<TorchContents>(module, "Contents")
      .def(nb::init<Engine*, bool, std::shared_ptr<Communicator>, int>(), "engine"_a.none(),
           "has_model"_a, "group"_a, "threads"_a)
      .def("add_location", &TorchContents::add_location)
      .def("add_tensor", &TorchContents::add_tensor)
      .def("set_stream", &TorchContents::set_stream)
      .def("save", &TorchContents::save)
      .def("load", &TorchContents::load)
      .def_ro("has_loaded", &TorchContents::has_loaded);
}

}  // namespace halfstep::python
