#include <halfstep/loss_scale.h>

#include "bindings.h"

namespace halfstep::python {
namespace {

using std::int64_t;
using std::optional;

void construct(DynamicLossScale* self, const std::string& policy, optional<double> init_scale,
               optional<double> growth_factor, optional<double> backoff_factor,
               optional<int64_t> growth_interval, optional<int64_t> hysteresis,
               bool consecutive_hysteresis, optional<double> min_scale, optional<double> max_scale,
               optional<bool> raise_error_at_min_scale) {
  new (self) DynamicLossScale({scale_policy(policy), init_scale, growth_factor, backoff_factor,
                               growth_interval, hysteresis, consecutive_hysteresis, min_scale,
                               max_scale, raise_error_at_min_scale});
}

nb::dict settings_and_state(const DynamicLossScale& self) {
  const LossScaleSettings& settings = self.settings();
  nb::dict dict;
  dict["policy"] = to_string(settings.policy);
  dict["init_scale"] = settings.init_scale;
  dict["growth_factor"] = settings.growth_factor;
  dict["backoff_factor"] = settings.backoff_factor;
  dict["growth_interval"] = settings.growth_interval;
  dict["hysteresis"] = settings.hysteresis;
  dict["consecutive_hysteresis"] = settings.consecutive_hysteresis;
  dict["min_scale"] = settings.min_scale;
  dict["max_scale"] = settings.max_scale;
  dict["raise_error_at_min_scale"] = settings.raise_error_at_min_scale;
  dict["scale"] = self.state().scale;
  dict["clean_steps"] = self.state().clean_steps;
  dict["hysteresis_left"] = self.state().hysteresis_left;
  return dict;
}

}  // namespace

void bind_loss_scale(nb::module_& module) {
  nb::class_<DynamicLossScale>(module, "DynamicLossScale")
      .def("__init__", &construct)
      .def("with_state",
           [](const DynamicLossScale& self, double scale, int64_t clean_steps, int64_t left) {
             return DynamicLossScale(self.settings(), {scale, clean_steps, left});
           })
      .def_prop_ro("scale", &DynamicLossScale::scale)
      .def_prop_ro("inv_scale", &DynamicLossScale::inv_scale)
      .def("update", &DynamicLossScale::update)
      .def("load", &DynamicLossScale::load)
      .def("as_dict", &settings_and_state);
}

}  // namespace halfstep::python
