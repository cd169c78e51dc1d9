#include "muon/schedule.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "core/cursor.h"
#include "math/low_precision.h"

namespace halfstep::muon {
namespace {

/// The phases in which an exchange starts and has ended.
struct Interval {
  std::size_t first = 0;
  std::size_t last = 0;
};

/// What one rank sends to another in one exchange: pieces, by their matrices and numbers.
struct Item {
  std::pair<i64, i64> key;
  ScratchAddress tensor;
  Part part;
  DType dtype;
};
using Items = std::map<int, std::vector<Item>>;

struct Traffic {
  Interval interval;
  Items out{};
  Items in{};
};

class Builder {
 public:
  Builder(const Assignments& assignments, std::span<const Holding> holdings, int rank)
      : holdings_(holdings),
        rank_(rank),
        gathers_(assignments.waves.size()),
        returns_(assignments.waves.size()) {
    lay_out_phases(assignments.waves);
    const std::vector<ScratchAddress> addresses = add_jobs(assignments.local_pieces);
    std::map<i64, ScratchAddress>
        whole;  // Matrices that are orthogonalised where the first pass leaves them.
    for (std::size_t i = 0; i < addresses.size(); ++i) {
      const LocalPiece& local = assignments.local_pieces[i];
      const Holding& held = holdings[local.holding];
      if (local.owner == rank && local.sends && local.elements.size() == held.shape.elements()) {
        whole[local.matrix] = addresses[i];
        continue;
      }
      const Item item{{local.matrix, local.piece},
                      addresses[i],
                      whole_part({local.elements.size()}),
                      held.dtype};
      if (local.sends) gathers_[local.wave].out[local.owner].push_back(item);
      returns_[local.wave][local.turn].in[local.owner].push_back(item);
    }
    for (const Task& task : assignments.tasks) {
      const auto found = whole.find(task.matrix);
      add_task(task, found == whole.end() ? std::nullopt : std::optional(found->second));
    }
    for (const Traffic& traffic : gathers_) add_messages(traffic);
    for (const auto& turns : returns_) {
      for (const Traffic& traffic : turns) add_messages(traffic);
    }
    place_buffers();
  }

  Schedule take() { return std::move(schedule_); }

 private:
  struct Buffer {
    std::size_t bytes;
    Interval life;
  };

  void lay_out_phases(const std::vector<Wave>& waves) {
    std::vector<Phase>& phases = schedule_.phases;
    const auto start = [&](Traffic& traffic, bool exchanges) {
      traffic.interval.first = phases.size();
      phases.push_back({.exchanges = exchanges});
    };
    const auto end = [&](Traffic& traffic) {
      traffic.interval.last = phases.size();
      const bool waits = phases[traffic.interval.first].exchanges;
      phases.push_back({.awaits = waits ? std::optional(traffic.interval.first) : std::nullopt});
    };
    const auto end_returns = [&](std::size_t w) {
      for (std::size_t turn = 0; turn < returns_[w].size(); ++turn) {
        if (turn > 0) start(returns_[w][turn], true);
        end(returns_[w][turn]);
      }
    };
    // Only a wave that travels starts early or ends late, since that takes more memory.
    for (std::size_t w = 0; w < waves.size(); ++w) {
      returns_[w].resize(waves[w].turns);
      if (w == 0 || !waves[w].gathers) start(gathers_[w], waves[w].gathers);
      if (w + 1 < waves.size() && waves[w + 1].gathers) start(gathers_[w + 1], true);
      end(gathers_[w]);
      if (w > 0 && waves[w - 1].returns) end_returns(w - 1);
      start(returns_[w][0], waves[w].returns);
      if (w + 1 == waves.size() || !waves[w].returns) end_returns(w);
    }
  }

  ScratchAddress add_buffer(std::size_t bytes, Interval life) {
    buffers_.push_back({bytes, life});
    return {buffers_.size() - 1};
  }

  /// Returns where each local piece is. A job begins where an 8-bit scale does, so it may have
  /// several.
  std::vector<ScratchAddress> add_jobs(const std::vector<LocalPiece>& locals) {
    std::vector<std::size_t> order(locals.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](std::size_t i) {
      return std::pair(locals[i].holding, locals[i].elements.begin);
    });
    std::vector<ScratchAddress> addresses(locals.size());
    for (std::size_t first = 0, end = 0; first < order.size(); first = end) {
      Job job{locals[order[first]].holding, locals[order[first]].elements, {buffers_.size()}};
      const std::size_t size = size_of(holdings_[job.holding].dtype);
      Interval life{schedule_.phases.size(), 0};
      do {
        const LocalPiece& local = locals[order[end]];
        const std::size_t arrives = returns_[local.wave][local.turn].interval.last;
        life = {std::min(life.first, local.sends ? gathers_[local.wave].interval.first : arrives),
                std::max(life.last, arrives)};
        job.elements.end = local.elements.end;
        addresses[order[end]] = {job.at.buffer, (local.elements.begin - job.elements.begin) * size};
      } while (++end < order.size() && locals[order[end]].elements.begin % math::kGroup != 0);
      add_buffer(job.elements.size() * size, life);
      schedule_.phases[life.first].first_passes.push_back(job);
      schedule_.phases[life.last].second_passes.push_back(job);
    }
    return addresses;
  }

  void add_task(const Task& task, std::optional<ScratchAddress> in_place) {
    const Holding& held = holdings_[task.holding];
    Traffic& gather = gathers_[task.wave];
    Traffic& back = returns_[task.wave][task.turn];
    const ScratchAddress at = in_place ? *in_place
                                       : add_buffer(held.shape.elements() * size_of(held.dtype),
                                                    {gather.interval.last, back.interval.first});
    i64 covered = 0;
    for (i64 number = 0; const auto& [part, source, holders] : task.pieces) {
      const Item item{{task.matrix, number++}, at, part, held.dtype};
      covered += part.elements();
      if (!in_place) gather.in[source].push_back(item);
      for (const int holder : holders) {
        if (!in_place || holder != rank_) back.out[holder].push_back(item);
      }
    }
    schedule_.phases[gather.interval.last].matrices.push_back(
        {task.holding, at, covered < held.shape.elements()});
  }

  /// Lays the items out in a new buffer, or in `given`.
  Message add_message(int rank, const std::vector<Item>& items, Interval life,
                      std::vector<Packing>& packings,
                      std::optional<ScratchAddress> given = std::nullopt) {
    const ScratchAddress at = given.value_or(ScratchAddress{buffers_.size()});
    Cursor cursor;
    for (const auto& [key, tensor, part, dtype] : items) {
      packings.push_back(
          {tensor, part, dtype, {at.buffer, cursor.take(part.elements() * size_of(dtype))}});
    }
    if (!given) add_buffer(cursor.end(), life);
    return {rank, at, cursor.end()};
  }

  void add_messages(const Traffic& traffic) {
    Phase& start = schedule_.phases[traffic.interval.first];
    Phase& end = schedule_.phases[traffic.interval.last];
    std::map<std::vector<std::pair<i64, i64>>, Message> packed;  // Replicas get one and the same.
    std::optional<ScratchAddress> own;
    for (const auto& [rank, items] : traffic.out) {
      std::vector<std::pair<i64, i64>> keys(items.size());
      std::ranges::transform(items, keys.begin(), &Item::key);
      const auto [found, fresh] = packed.try_emplace(keys);
      if (fresh) found->second = add_message(rank, items, traffic.interval, start.packs);
      if (rank == rank_) own = found->second.at;
      if (rank != rank_) start.to.push_back({rank, found->second.at, found->second.bytes});
    }
    for (const auto& [rank, items] : traffic.in) {
      const Message message = add_message(rank, items, traffic.interval, end.unpacks,
                                          rank == rank_ ? own : std::nullopt);
      if (rank != rank_) start.from.push_back(message);
    }
  }

  /// Each buffer goes to the first gap between those that are alive when it begins.
  void place_buffers() {
    std::vector<std::size_t> order(buffers_.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [this](std::size_t b) { return buffers_[b].life.first; });
    schedule_.buffer_offsets.resize(buffers_.size());
    std::map<std::size_t, std::size_t> alive;  // Buffers by their offsets.
    std::size_t now = 0;
    std::size_t tight =
        0;  // Up to here no gap was of use in this phase, which may have many buffers.
    for (const std::size_t b : order) {
      if (buffers_[b].life.first != now) {
        now = buffers_[b].life.first;
        std::erase_if(alive,
                      [&](const auto& held) { return buffers_[held.second].life.last < now; });
        tight = 0;
      }
      const auto room_of = [this](std::size_t buffer) {
        Cursor cursor;
        cursor.take(buffers_[buffer].bytes);
        return cursor.end();
      };
      std::size_t offset = tight;
      for (auto next = alive.lower_bound(offset);
           next != alive.end() && next->first < offset + room_of(b); ++next) {
        offset = next->first + room_of(next->second);
      }
      alive[offset] = b;
      schedule_.buffer_offsets[b] = offset;
      tight = offset + room_of(b);
      schedule_.bytes = std::max(schedule_.bytes, tight);
    }
  }

  std::span<const Holding> holdings_;
  int rank_;
  std::vector<Traffic> gathers_;               // For each wave.
  std::vector<std::vector<Traffic>> returns_;  // For each wave and turn.
  std::vector<Buffer> buffers_;
  Schedule schedule_;
};

}  // namespace

Schedule schedule(const Assignments& assignments, std::span<const Holding> holdings, int own_rank) {
  return Builder(assignments, holdings, own_rank).take();
}

}  // namespace halfstep::muon
