// The rank in charge of a name hears who holds which piece of its matrices, and tells rank 0 only
// each matrix's cost and ranks. Rank 0 picks the owners, and the answers go back the same way.
#include "muon/assignment.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "comm/collectives.h"

namespace halfstep::muon {
namespace {

/// Larger matrices keep a GPU busy by themselves.
constexpr i64 kBatchElements = i64{1} << 24;
/// How many of the largest matrices a rank may get back in one turn.
constexpr double kMatricesInTurn = 2;

void write_assignment(Writer& out, const Assignment& assignment) {
  for (const i64 number :
       {assignment.matrix, i64{assignment.owner}, i64{assignment.wave}, i64{assignment.turn}}) {
    out.number(number);
  }
}

Assignment read_assignment(Reader& in) {
  return {in.number(), static_cast<int>(in.number()), static_cast<int>(in.number()),
          static_cast<int>(in.number())};
}

/// Rising ranks as runs with one stride, of which a mesh has few.
void write_ranks(Writer& out, const std::vector<int>& ranks) {
  for (std::size_t first = 0, end = 0; first < ranks.size(); first = end) {
    const int stride = first + 1 < ranks.size() ? ranks[first + 1] - ranks[first] : 0;
    for (end = first + 1; end < ranks.size() && ranks[end] - ranks[end - 1] == stride;) ++end;
    out.number(static_cast<i64>(end - first));
    out.number(ranks[first]);
    out.number(stride);
  }
}

template <class Visit>
void for_each_rank(std::string_view runs, const Visit& visit) {
  for (Reader in(runs); !in.done();) {
    const i64 count = in.number();
    const i64 first = in.number();
    const i64 stride = in.number();
    for (i64 i = 0; i < count; ++i) visit(static_cast<int>(first + i * stride));
  }
}

std::string ranks_text(const std::vector<int>& ranks) {
  Writer out;
  write_ranks(out, ranks);
  return out.bytes();
}

/// The matrices whose names this rank is in charge of.
class MatrixDirectory {
 public:
  explicit MatrixDirectory(std::vector<std::string> offers) : offers_(std::move(offers)) {
    for (int rank = 0; rank < std::ssize(offers_); ++rank) {
      for (Reader in(offers_[rank]); !in.done();) {
        Matrix& matrix = matrices_[{in.text(), in.number(), in.number()}];
        matrix.cost = in.number();
        matrix.elements = in.number();
        auto& holders = matrix.pieces[in.text()];
        holders.push_back({rank, in.number()});
      }
    }
  }

  [[nodiscard]] std::string summary() const {
    Writer out;
    for (const auto& [key, matrix] : matrices_) {
      std::vector<int> ranks;
      for (const auto& [part, holders] : matrix.pieces) {
        for (const Holder& holder : holders) ranks.push_back(holder.rank);
      }
      std::ranges::sort(ranks);
      ranks.erase(std::ranges::unique(ranks).begin(), ranks.end());
      out.number(matrix.cost);
      out.number(matrix.elements);
      out.number(std::ssize(matrix.pieces));
      out.text(ranks_text(ranks));
    }
    return out.bytes();
  }

  [[nodiscard]] std::vector<Writer> replies(std::string_view assignments) const {
    std::vector<Writer> out(offers_.size());
    Reader in(assignments);
    for (const auto& [key, matrix] : matrices_) reply(matrix, read_assignment(in), out);
    return out;
  }

 private:
  struct Holder {
    int rank;
    i64 local;  // Its index among that rank's local pieces.
  };
  struct Matrix {
    i64 cost = 0;
    i64 elements = 0;
    std::map<std::string_view, std::vector<Holder>> pieces;
  };

  static void reply(const Matrix& matrix, const Assignment& assignment, std::vector<Writer>& out) {
    // The replicas in the owner's place send, since they are likely in its replica of the model.
    std::size_t place = 0;
    i64 owners_local = 0;
    for (const auto& [part, holders] : matrix.pieces) {
      const auto owner = std::ranges::find(holders, assignment.owner, &Holder::rank);
      if (owner == holders.end()) continue;
      place = owner - holders.begin();
      owners_local = owner->local;
    }
    Writer pieces;
    for (i64 piece = 0; const auto& [part, holders] : matrix.pieces) {
      const Holder& source = holders[place % holders.size()];
      std::vector<int> ranks;
      for (const Holder& holder : holders) ranks.push_back(holder.rank);
      pieces.text(part);
      pieces.number(source.rank);
      pieces.text(ranks_text(ranks));
      for (const Holder& holder : holders) {
        Writer& to = out[holder.rank];
        to.flag(false);
        to.number(holder.local);
        write_assignment(to, assignment);
        to.number(piece);
        to.flag(&holder == &source);
      }
      ++piece;
    }
    Writer& to = out[assignment.owner];
    to.flag(true);
    to.number(owners_local);
    write_assignment(to, assignment);
    to.text(pieces.bytes());
  }

  std::vector<std::string> offers_;
  std::map<std::tuple<std::string_view, i64, i64>, Matrix> matrices_;
};

/// Rank 0's part: the owner, wave and turn of every matrix.
class Scheduler {
 public:
  Scheduler(const std::vector<std::string>& summaries, bool batches) : ranks_(summaries.size()) {
    for (std::size_t rank = 0; rank < ranks_; ++rank) {
      for (Reader in(summaries[rank]); !in.done();) {
        matrices_.push_back({rank, in.number(), in.number(), in.number(), in.text()});
        room_ = std::max(room_, matrices_.back().elements);
      }
    }
    if (batches) room_ = std::min(4 * room_, std::max(room_, kBatchElements));
    std::vector<Matrix*> order;
    for (Matrix& matrix : matrices_) order.push_back(&matrix);
    std::ranges::stable_sort(order, std::greater(), &Matrix::cost);
    pick_owners(order);
    std::ranges::stable_sort(order, {}, [](const Matrix* m) { return m->assignment.wave; });
    pick_turns(order);
  }

  [[nodiscard]] std::vector<Writer> assignments() const {
    std::vector<Writer> out(ranks_);
    for (const Matrix& matrix : matrices_)
      write_assignment(out[matrix.directory], matrix.assignment);
    return out;
  }

  [[nodiscard]] std::string waves() const {
    Writer out;
    for (const auto& [gathers, returns, turns] : waves_) {
      out.flag(gathers);
      out.flag(returns);
      out.number(turns);
    }
    return out.bytes();
  }

 private:
  struct Matrix {
    std::size_t directory;
    i64 cost;
    i64 elements;
    i64 pieces;
    std::string_view holders;
    Assignment assignment{};
  };

  /// The costliest first, each to the holder that has least to do.
  void pick_owners(std::span<Matrix* const> order) {
    std::vector<double> loads(ranks_);
    std::vector<int> waves(ranks_);
    std::vector<i64> filled(ranks_);
    for (i64 number = 0; Matrix* matrix : order) {
      int owner = -1;
      for_each_rank(matrix->holders, [&](int rank) {
        if (owner < 0 || loads[rank] < loads[owner]) owner = rank;
      });
      loads[owner] += static_cast<double>(matrix->cost);
      if ((filled[owner] += matrix->elements) > room_) {
        ++waves[owner];
        filled[owner] = matrix->elements;
      }
      matrix->assignment = {number++, owner, waves[owner]};
    }
  }

  void pick_turns(std::span<Matrix* const> order) {
    std::vector<double> arriving(ranks_);
    for (Matrix* matrix : order) {
      const double piece =
          static_cast<double>(matrix->elements) / static_cast<double>(matrix->pieces);
      int holders = 0;
      bool is_full = false;
      for_each_rank(matrix->holders, [&](int rank) {
        ++holders;
        is_full = is_full || arriving[rank] + piece > kMatricesInTurn * static_cast<double>(room_);
      });
      const bool is_new = matrix->assignment.wave == std::ssize(waves_);
      if (is_new) waves_.emplace_back();
      if (is_new || (is_full && holders > 1)) std::ranges::fill(arriving, 0);
      Wave& wave = waves_.back();
      if (holders == 1) continue;
      wave.turns += is_full && !is_new ? 1 : 0;
      wave.returns = true;
      wave.gathers = wave.gathers || matrix->pieces > 1;
      matrix->assignment.turn = wave.turns - 1;
      for_each_rank(matrix->holders, [&](int rank) { arriving[rank] += piece; });
    }
  }

  std::size_t ranks_;
  std::vector<Matrix> matrices_;
  std::vector<Wave> waves_;
  i64 room_ = 0;  // The elements that one owner takes in one wave.
};

std::vector<MatrixPiece> read_pieces(std::string_view text) {
  std::vector<MatrixPiece> pieces;
  for (Reader in(text); !in.done();) {
    pieces.push_back({decode_part(in.text()), static_cast<int>(in.number())});
    for_each_rank(in.text(), [&](int rank) { pieces.back().holders.push_back(rank); });
  }
  return pieces;
}

}  // namespace

Assignments assign_owners(Communicator& group, std::span<const Holding> holdings, bool batches) {
  Assignments assigned;
  std::vector<Writer> offers(group.size());
  for (std::size_t h = 0; h < holdings.size(); ++h) {
    const Holding& held = holdings[h];
    Writer& out = offers[coordinator_of(held.name, offers.size())];
    for (const Slice& slice : slices_of(held.part, held.shape.stack_dims)) {
      out.text(held.name);
      out.number(held.instance);
      out.number(slice.index);
      out.number(static_cast<i64>(held.shape.cost(held.steps)));
      out.number(held.shape.elements());
      out.text(encode(slice.part));
      out.number(std::ssize(assigned.local_pieces));
      assigned.local_pieces.push_back({{}, h, slice.local});
    }
  }
  const MatrixDirectory directory(exchange_texts(group, offers));
  const auto summaries = texts_on_rank_0(group, directory.summary());
  const Scheduler scheduler(summaries, batches);  // Only rank 0's has any matrix.
  const auto assignments = exchange_texts(group, scheduler.assignments());
  const std::string waves = broadcast_text(group, scheduler.waves());
  for (Reader in(waves); !in.done();)
    assigned.waves.push_back({in.flag(), in.flag(), static_cast<int>(in.number())});

  for (const std::string& reply : exchange_texts(group, directory.replies(assignments[0]))) {
    for (Reader in(reply); !in.done();) {
      const bool is_task = in.flag();
      LocalPiece& local = assigned.local_pieces.at(in.number());
      const Assignment assignment = read_assignment(in);
      if (is_task) {
        assigned.tasks.push_back({assignment, local.holding, read_pieces(in.text())});
      } else {
        local = {assignment, local.holding, local.elements, in.number(), in.flag()};
      }
    }
  }
  std::ranges::sort(assigned.local_pieces, {},
                    [](const LocalPiece& s) { return std::pair(s.matrix, s.piece); });
  std::ranges::sort(assigned.tasks, {}, &Task::matrix);
  return assigned;
}

}  // namespace halfstep::muon
