// report: from a log to its summary and its page.
#include <unistd.h>

#include "../terminal.h"
#include "checkpoint/files.h"
#include "core/paths.h"
#include "core/text.h"
#include "summary.h"

namespace halfstep::cli {
namespace {

using checkpoint::Path;

Path page_for(const Path& log, const std::vector<std::string>& operands) {
  Path usual = Path(log).replace_extension(".html");
  if (operands.size() == 1) return usual;
  const Path page = local_path(operands[1]);
  std::error_code error;
  return !page.has_filename() || is_directory(page, error) ? page / usual.filename() : page;
}

void check_replaceable(const Path& page) {
  if (!checkpoint::would_replace_data(page)) return;
  constexpr std::uint64_t kHeadBytes = 4096;  // The head holds the title, whatever the file name.
  const checkpoint::Descriptor old = checkpoint::open_to_read(page);
  const std::string head = old.read(0, std::min(old.size(), kHeadBytes));
  require(
      head.starts_with("<!DOCTYPE html>") && head.find(" halfstep</title>") != std::string::npos,
      "The page would overwrite '", page.native(), "', which is not an earlier report. Name ",
      "another file, or remove that one.");
}

}  // namespace

Result report_log(const Arguments& arguments) {
  const Path log = local_path(arguments.operands[0]);
  const Path page = page_for(log, arguments.operands);
  Meter meter("Reading");
  const report::Run run = report::read_log(log, std::ref(meter));
  Result result = report::summary_of(run);

  const std::string html = report::page_of(run, log.filename().native());
  check_replaceable(page);
  checkpoint::NewFile file(page, cat(page.native(), ".", ::getpid(), ".part"), html.size());
  file.write(0, html.data(), html.size());
  file.publish();
  result.json["page"] = page.native();
  result.json["bytes"] = html.size();
  result.text += cat("\nWrote ", printable(page.native()), ", ", in_bytes(html.size()), ".\n");
  return result;
}

}  // namespace halfstep::cli
