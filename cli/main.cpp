// The halfstep program: its command line, output and exit codes.
#include <getopt.h>
#include <halfstep/backends.h>

#include <algorithm>
#include <iostream>
#include <span>

#include "commands.h"
#include "core/text.h"
#include "setup.h"
#include "terminal.h"

namespace halfstep::cli {
namespace {

constexpr int kFailed = 1;
constexpr int kBadUsage = 2;

struct Option {
  const char* name;
  const char* value;
  const char* help;
};

struct Command {
  std::string name;
  std::string operands;
  std::size_t least;
  std::size_t most;
  std::string help;
  std::vector<Option> options;
  Result (*run)(const Arguments&);
};

/// The options that describe a model and its optimizer, followed by `own`.
std::vector<Option> with_setup(const std::vector<Option>& own) {
  static const std::string kRules = [] {
    std::string names;
    for (const std::string& rule : fused_rules()) names += cat(names.empty() ? "" : ", ", rule);
    return names + ". The first is the default, and sgd has a momentum.";
  }();
  std::vector<Option> all{
      {"parameters", "N", "Such as 124M, the default, 1.2B or 1T."},
      {"dtype", "TYPE", "fp16, bf16 (the default), fp32 or fp64."},
      {"rule", "RULE", kRules.c_str()},
      {"moments", "FORMAT", "fp32 (the default), bf16 or 8bit."},
      {"master", "yes|no", "Whether bf16 weights have masters. By default yes."}};
  all.insert(all.end(), own.begin(), own.end());
  return all;
}

std::vector<Command> commands() {
  return {
      {"inspect", "CHECKPOINT", 1, 1, "List what a checkpoint holds.", {}, inspect},
      {"verify", "CHECKPOINT", 1, 1, "Read a whole checkpoint, and name any damage.", {}, verify},
      {"export",
       "CHECKPOINT [FILE]",
       1,
       2,
       "Write the unsplit model to FILE, or to model.safetensors.",
       {{"dtype", "TYPE", "fp16, bf16, fp32 or fp64. By default, each tensor's in the model."},
        {"ema", "", "Write the moving average in place of the weights."}},
       export_weights},
      {"report",
       "LOG [PAGE]",
       1,
       2,
       "Summarise a run's log, and draw it as an HTML page.",
       {},
       report_log},
      {"info", "", 0, 0, "Show the processor and the back ends.", {}, info},
      {"plan", "", 0, 0, "Work out each rank's memory, and the bytes that a step moves.",
       with_setup(
           {{"zero", "STAGE", "0 (the default), 1 or 2."},
            {"ranks", "N", "The data-parallel ones. By default 1."},
            {"accumulate", "yes|no", "Whether micro-batches add up in float32. By default no."},
            {"ema", "yes|no", "Whether there is a moving average. By default no."},
            {"fit", "SIZE", "A GPU's memory, such as 24GB. Names the most exact set-up that fits."},
            {"activations", "SIZE",
             "With --fit, the room to leave. By default a quarter of the GPU."},
            {"host", "SIZE", "With --fit, a rank's host memory. By default, enough."},
            {"disk", "SIZE", "With --fit, a rank's disk space, or 0. By default, enough."}}),
       plan},
      {"bench", "", 0, 0, "Time the step on this processor.",
       with_setup({{"threads", "N", "By default, all."},
                   {"steps", "N", "How many to time. By default 10."}}),
       bench},
  };
}

std::string help() {
  std::vector<std::vector<std::string>> rows;
  for (const Command& c : commands()) rows.push_back({cat("  ", c.name, " ", c.operands), c.help});
  return cat("Usage: halfstep COMMAND [OPTIONS]\n\n", table(rows),
             "\nEach takes --json and --help. The exit code is 0 for success, 1 for a failure or a "
             "damaged\nfile, and 2 for a wrong command line.\n");
}

std::string help(const Command& command) {
  std::vector<std::vector<std::string>> rows;
  rows.reserve(command.options.size() + 1);
  for (const Option& o : command.options)
    rows.push_back({cat("  --", o.name, " ", o.value), o.help});
  rows.push_back({"  --json", "Print the result, or the error, as JSON."});
  return cat("Usage: halfstep ", command.name, " [OPTIONS] ", command.operands, "\n\n",
             command.help, "\n\n", table(rows));
}

/// `words` starts with the command's name.
Arguments parse(const Command& command, std::span<char*> words) {
  std::vector<option> known{{"help", no_argument, nullptr, 'h'}, {"json", no_argument, nullptr, 0}};
  for (const Option& o : command.options)
    known.push_back({o.name, *o.value == 0 ? no_argument : required_argument, nullptr, 0});
  known.push_back({});
  Arguments arguments;
  while (true) {
    int index = 0;
    const int found =
        getopt_long(static_cast<int>(words.size()), words.data(), ":h", known.data(), &index);
    if (found == -1) break;
    require<UsageError>(found != ':', words[optind - 1], " needs a value.");
    require<UsageError>(
        found != '?', command.name, " has no option ",
        optopt != 0 ? std::string{'-', static_cast<char>(optopt)} : words[optind - 1], ".");
    arguments.options[known[index].name] = optarg == nullptr ? "" : optarg;
  }
  arguments.operands.assign(words.begin() + optind, words.end());
  return arguments;
}

void print(const Json& json) {
  std::cout << json.dump(2, ' ', true, Json::error_handler_t::replace) << '\n';
}

void run(std::vector<char*> words, bool as_json) {
  require<UsageError>(!words.empty(), "Name a command.");
  const std::string name = words[0];
  if (name == "--help" || name == "-h" || name == "help" || name == "--version") {
    std::cout << (name == "--version" ? cat("halfstep ", version(), "\n") : help());
    return;
  }
  const auto all = commands();
  const auto command = std::ranges::find(all, name, &Command::name);
  require<UsageError>(command != all.end(), "There is no command '", name, "'.");
  const Arguments arguments = parse(*command, words);
  if (arguments.options.contains("help")) {
    std::cout << help(*command);
    return;
  }
  const std::size_t given = arguments.operands.size();
  require<UsageError>(given >= command->least && given <= command->most, name, " takes ",
                      command->most == 0 ? "only options" : command->operands, ".");
  const Result result = command->run(arguments);
  if (as_json || arguments.options.contains("json")) return print(result.json);
  std::cout << result.text;
}

int fail(const std::string& message, int code, bool as_json) {
  if (as_json) print({{"ok", false}, {"error", message}});
  std::cerr << "halfstep: " << printable(message) << '\n';
  if (code == kBadUsage) std::cerr << "See halfstep --help.\n";
  return code;
}

int run_to_exit_code(std::vector<char*> words) {
  // Take --json first, so that it works before the command and for errors in the other words.
  const bool as_json = std::erase(words, std::string_view("--json")) > 0;
  try {
    run(std::move(words), as_json);
    return std::cout.flush() ? 0 : fail("Cannot write the output.", kFailed, false);
  } catch (const UsageError& error) {
    return fail(error.what(), kBadUsage, as_json);
  } catch (const Interrupted& interrupted) {
    return fail("Interrupted.", 128 + interrupted.signal, as_json);
  } catch (const std::bad_alloc&) {
    return fail("There is not enough memory.", kFailed, as_json);
  } catch (const std::exception& error) {
    return fail(error.what(), kFailed, as_json);
  }
}

}  // namespace
}  // namespace halfstep::cli

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): only if printing fails.
  return halfstep::cli::run_to_exit_code({argv + 1, argv + argc});
}
