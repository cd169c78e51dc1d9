#include <halfstep/stragglers.h>

#include "bindings.h"

namespace halfstep::python {
namespace {

void construct_stragglers(Stragglers* self, std::shared_ptr<Communicator> group, std::int64_t every,
                          double ratio, double margin, std::int64_t patience,
                          std::optional<int> cuda_index) {
  const Device device = cuda_index ? Device{DeviceType::cuda, *cuda_index} : Device{};
  new (self) Stragglers(std::move(group), {every, ratio, margin, patience, device});
}

nb::tuple spread_values(const RankSpread& s) {
  return nb::make_tuple(s.min, s.min_rank, s.median, s.median_rank, s.max, s.max_rank);
}

nb::list section_values(const StragglerReport& report) {
  nb::list list;
  for (const auto& [name, waits, seconds, throughput] : report.sections) {
    const nb::object spread = throughput ? nb::object(spread_values(*throughput)) : nb::none();
    list.append(nb::make_tuple(name, waits, spread_values(seconds), spread));
  }
  return list;
}

nb::list slow_values(const StragglerReport& report) {
  return as_tuples(report.slow, &SlowRank::rank, &SlowRank::section, &SlowRank::ratio,
                   &SlowRank::reports);
}

std::vector<std::string> warnings_of(const StragglerReport& report) {
  std::vector<std::string> texts;
  for (const SlowRank& slow : report.slow) {
    if (slow.is_new) texts.push_back(to_string(slow));
  }
  return texts;
}

/// Wraps a method that takes `Args` and then a stream.
template <class... Args>
auto with_stream(auto method) {
  return [method](Stragglers& self, Args... args, const nb::int_& stream) {
    return (self.*method)(args..., as_stream(stream));
  };
}

}  // namespace

void bind_stragglers(nb::module_& module) {
  nb::class_<StragglerReport>(module, "StragglerReport")
      .def_ro("step", &StragglerReport::step)
      .def_ro("steps", &StragglerReport::steps)
      .def_ro("compute", &StragglerReport::compute)
      .def_ro("waiting", &StragglerReport::waiting)
      .def("sections", &section_values)
      .def("slow", &slow_values)
      .def("warnings", &warnings_of)
      .def("text", [](const StragglerReport& self) { return to_string(self); });

  nb::class_<Stragglers>(module, "Stragglers")
      .def("__init__", &construct_stragglers)
      .def(
          "begin",
          [](Stragglers& self, std::string_view name, std::optional<double> work, bool waits,
             const nb::int_& stream) { return self.begin(name, {work, waits}, as_stream(stream)); })
      .def("begin_wait", with_stream(&Stragglers::begin_wait))
      .def("end", with_stream<Stragglers::Token>(&Stragglers::end))
      .def("step", with_stream(&Stragglers::step))
      .def("report", with_stream(&Stragglers::report))
      .def("set_enabled", with_stream<bool>(&Stragglers::set_enabled))
      .def_prop_ro("enabled", &Stragglers::enabled);
}

}  // namespace halfstep::python
