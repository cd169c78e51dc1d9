// The commands of the halfstep program. Each gives its result both as JSON and as text.
#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "arguments.h"

namespace halfstep::cli {

using Json = nlohmann::ordered_json;

struct Result {
  Json json;
  std::string text;
};

Result inspect(const Arguments& arguments);
Result verify(const Arguments& arguments);
Result export_weights(const Arguments& arguments);
Result report_log(const Arguments& arguments);
Result info(const Arguments& arguments);
Result plan(const Arguments& arguments);
Result bench(const Arguments& arguments);

}  // namespace halfstep::cli
