// report: from a log to its summary and its page.
#include <unistd.h>

#include "../terminal.h"
#include "checkpoint/files.h"
#include "core/text.h"
#include "page.h"
#include "reader.h"
#include "summary.h"

namespace halfstep::cli {
namespace {

using checkpoint::Path;

Path page_for(const Path& log, const std::vector<std::string>& operands) {
  Path usual = Path(log).replace_extension(".html");
  if (operands.size() == 1) return usual;
  const Path page = operands[1];
  std::error_code error;
  return !page.has_filename() || is_directory(page, error) ? page / usual.filename() : page;
}

void check_replaceable(const Path& page, const Path& log) {
  std::error_code error;
  if (!exists(page, error)) return;
  require(!equivalent(page, log, error), "The page '", page.native(),
          "' would overwrite the log. Name another.");
  require(is_regular_file(page, error), "The page '", page.native(), "' is not a regular file.");
  // As when *.jsonl matches two.
  const checkpoint::Descriptor old = checkpoint::open_to_read(page);
  const std::string head = old.read(0, std::min<std::uint64_t>(old.size(), 200));
  require(head.starts_with('<') || head.find("\"halfstep-log\"") == std::string::npos, "The page '",
          page.native(), "' would overwrite another log. Name one log at a time.");
}

}  // namespace

Result report_log(const Arguments& arguments) {
  const Path log = arguments.operands[0];
  const Path page = page_for(log, arguments.operands);
  check_replaceable(page, log);
  Meter meter("Reading");
  const report::Run run = report::read_log(log, std::ref(meter));
  Result result = report::summary_of(run);

  const std::string html = report::page_of(run, log.filename().native());
  checkpoint::NewFile file(page, cat(page.native(), ".", ::getpid(), ".part"), html.size());
  file.write(0, html.data(), html.size());
  file.publish();
  result.json["page"] = page.native();
  result.json["bytes"] = html.size();
  result.text += cat("\nWrote ", printable(page.native()), ", ", in_bytes(html.size()), ".\n");
  return result;
}

}  // namespace halfstep::cli
