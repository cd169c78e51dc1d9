// checkpoint_scale [RANKS]: what a save and a load cost each rank under FSDP2, on RANKS and on ten
// times as many. The ranks are threads, and each holds two elements of every tensor, so the figures
// are the bookkeeping's, with neither data nor network in them.
#include <halfstep/checkpoint.h>
#include <malloc.h>

#include <cstdio>
#include <cstdlib>
#include <random>

#include "support/thread_ranks.h"

namespace {

thread_local double held_bytes = 0;
thread_local double peak_bytes = 0;

}  // namespace

[[gnu::noinline]] void* operator new(std::size_t bytes) {
  void* memory = std::malloc(bytes);
  if (memory == nullptr) throw std::bad_alloc();
  held_bytes += static_cast<double>(malloc_usable_size(memory));
  peak_bytes = std::max(peak_bytes, held_bytes);
  return memory;
}
[[gnu::noinline]] void operator delete(void* memory) noexcept {
  held_bytes -= static_cast<double>(malloc_usable_size(memory));
  std::free(memory);
}
void operator delete(void* memory, std::size_t /*bytes*/) noexcept { operator delete(memory); }

namespace halfstep::test {
namespace {

constexpr int kLargeJob = 16384;

/// The manifest's MiB; then for the save and the load, rank 0's ms and MiB, and the busiest rank's.
using Row = std::array<double, 9>;

std::vector<std::string> llama_names(int layers) {
  std::vector<std::string> names{"model.embed_tokens.weight", "model.norm.weight",
                                 "lm_head.weight"};
  for (int layer = 0; layer < layers; ++layer) {
    for (const char* part : {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj",
                             "self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj",
                             "input_layernorm", "post_attention_layernorm"}) {
      names.push_back("model.layers." + std::to_string(layer) + "." + part + ".weight");
    }
  }
  return names;
}

Row measure(const std::vector<std::string>& names, int size) {
  const auto folder = std::filesystem::temp_directory_path() /
                      ("halfstep-scale-" + std::to_string(std::random_device()()));
  Row row{};
  std::mutex mutex;
  run_ranks(thread_ranks(size, Seconds(900)), [&](const Rank& rank) {
    std::vector<std::uint16_t> weights(2 * names.size());
    std::vector<Group> groups(1);
    std::vector<Placement> placements;
    for (std::size_t t = 0; t < names.size(); ++t) {
      placements.push_back({names[t], {{size, 2}}, {{{rank->rank(), rank->rank() + 1}}, {}}});
      groups[0].parameters.push_back({names[t], {&weights[2 * t], DType::bfloat16, {1, 2}}});
    }
    Optimizer optimizer(std::move(groups));
    optimizer.distribute({.group = rank}, std::move(placements));
    std::vector<std::uint16_t> gradient(2, 0x3F80);
    for (std::size_t t = 0; t < names.size(); ++t)
      optimizer.set_gradient(t, {gradient.data(), DType::bfloat16, {1, 2}});
    optimizer.step({.threads = 1});

    const Contents contents{.optimizer = &optimizer, .threads = 1};
    for (const std::size_t column : {1, 5}) {
      const double start = thread_cpu_seconds() - rank->traffic.cpu_seconds;
      const double before = peak_bytes = held_bytes;
      column == 1 ? save(folder, contents) : static_cast<void>(load(folder, contents));
      const std::array own{1e3 * (thread_cpu_seconds() - rank->traffic.cpu_seconds - start),
                           (peak_bytes - before) / 0x1p20};
      const std::scoped_lock lock(mutex);
      for (std::size_t i = 0; i < 2; ++i) {
        if (rank->rank() == 0) row[column + i] = own[i];
        row[column + 2 + i] = std::max(row[column + 2 + i], own[i]);
      }
    }
  });
  row[0] = static_cast<double>(file_size(folder / "manifest.json")) / 0x1p20;
  remove_all(folder);
  return row;
}

void print_row(std::size_t tensors, int ranks, const Row& row, const char* how) {
  std::printf("| %7zu | %5d | %8.2f |", tensors, ranks, row[0]);
  for (std::size_t i = 1; i < row.size(); i += 2)
    std::printf(" %6.0f, %6.1f |", row[i], row[i + 1]);
  std::printf("%s\n", how);
  std::fflush(stdout);
}

void run(int ranks) {
  std::puts("The manifest in MiB. For each rank, CPU time in ms and the most memory in MiB.\n");
  std::puts(
      "| tensors | ranks | manifest |   save, rank 0 |  save, busiest |   load, rank 0 |  load, "
      "busiest |");
  const auto names = llama_names(126);
  const Row few = measure(names, ranks);
  print_row(names.size(), ranks, few, "");
  const Row many = measure(names, 10 * ranks);
  print_row(names.size(), 10 * ranks, many, "");
  Row large{};
  for (std::size_t i = 0; i < large.size(); ++i) {
    large[i] = many[i] + std::max(many[i] - few[i], 0.0) * (kLargeJob - 10 * ranks) / (9 * ranks);
  }
  print_row(names.size(), kLargeJob, large, " the line through those two");
  const auto more = llama_names(11111);
  print_row(more.size(), 2, measure(more, 2), "");  // Ranks are threads, so their memory adds up.
}

}  // namespace
}  // namespace halfstep::test

int main(int argc, char** argv) {
  try {
    const int ranks = argc > 1 ? std::stoi(argv[1]) : 64;
    if (ranks < 4 || ranks > 1024)
      throw std::invalid_argument("Give a number of ranks from 4 to 1024.");
    halfstep::test::run(ranks);
    return EXIT_SUCCESS;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return EXIT_FAILURE;
  }
}
