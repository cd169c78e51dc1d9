// The kernels behind DeviceOps give the CPU's bits, at every alignment and length.
#include <cmath>

#include "backend/device_ops.h"
#include "trial.h"

namespace halfstep::test {
namespace {

/// Where a piece lies in its source and in its target.
struct Piece {
  i64 from;
  i64 to;
  i64 count;
};

/// Pieces with gaps between them, so that a stray store shows.
struct PieceList {
  /// Each pair of alignments, and lengths from no body at all to several packs with a tail.
  static PieceList small() {
    PieceList made;
    for (i64 n = 0; n < 64; ++n) made.add(n / 8, n % 8, n % 5 == 0 ? n / 2 : 41 + n % 9);
    return made;
  }
  /// Few enough that thread blocks share a chunk, and long enough that they go round twice.
  static PieceList large() {
    PieceList made;
    made.add(0, 0, kChunk + 4101);
    made.add(5, 2, 9003);
    return made;
  }

  void add(i64 from_offset, i64 to_offset, i64 count) {
    all.push_back({room + from_offset, room + to_offset, count});
    room += (count / 8 + 3) * 8;
  }

  std::vector<Piece> all;
  i64 room = 0;
};

Buffer random_buffer(const Target& target, DType dtype, i64 count, u64 seed) {
  Buffer buffer(target, dtype, {count});
  buffer.upload(Random(seed).spread(count, -20, 4));
  return buffer;
}

Operand whole(const Buffer& buffer) {
  return {.data = buffer.view().data, .dtype = buffer.view().dtype, .present = true};
}

class Jobs : public testing::Test {
 protected:
  using Scenario = std::function<Values(const Target&, DeviceOps&, const PieceList&)>;

  static void expect_as_on_cpu(const Scenario& scenario, bool with_large = true) {
    for (const PieceList& pieces : {PieceList::small(), PieceList::large()}) {
      EXPECT_TRUE(as_on_cpu(cuda_target(false),
                            [&](const Target& target) {
                              return scenario(target, *make_device_ops(target.device, {}), pieces);
                            }))
          << pieces.all.size() << " pieces";
      if (!with_large) break;
    }
  }
};

TEST_F(Jobs, PackMovesEachElementToItsPlaceAndCountsItsFaults) {
  for (const DType dtype : kFloatingTypes) {
    for (const PieceList& pieces : {PieceList::small(), PieceList::large()}) {
      const Target gpu = cuda_target(false);
      Values values = rounded(dtype, Random(1).spread(pieces.room, -20, 15));
      for (std::size_t i = 0; i < values.size(); i += 53) {
        values[i] = i % 3 == 0 ? kNan : i % 3 == 1 ? -kInf : 0x1P1020;  // The last only in float64.
      }
      values = rounded(dtype, values);
      const Buffer tensor(gpu, dtype, {pieces.room});
      tensor.upload(values);
      const Buffer packed = random_buffer(gpu, dtype, pieces.room, 2);

      Values expected = packed.download();
      std::vector<math::Faults> faults(pieces.all.size());
      ChunkList list;
      for (i32 n = 0; n < std::ssize(pieces.all); ++n) {
        const auto [from, to, count] = pieces.all[n];
        const bool absent = n % 7 == 6;
        add_chunks(list.chunks,
                   {absent ? Operand{.dtype = dtype} : whole(tensor), from, count, to, n});
        for (i64 i = 0; i < count; ++i) {
          const double value = expected[to + i] = absent ? 0 : values[from + i];
          faults[n].nans += std::isnan(value) ? 1 : 0;
          faults[n].infs += std::isinf(value) ? 1 : 0;
        }
      }
      const auto ops = make_device_ops(gpu.device, {});
      const std::size_t bytes = faults.size() * sizeof(math::Faults);
      const auto counters = ops->allocate(bytes);
      ops->clear(counters.get(), bytes);
      ops->pack(list, packed.view().data, static_cast<math::Faults*>(counters.get()));
      std::vector<math::Faults> found(faults.size());
      ops->download(found.data(), counters.get(), bytes);
      EXPECT_TRUE(same(packed.download(), expected)) << to_string(dtype);
      for (std::size_t n = 0; n < faults.size(); ++n) {
        EXPECT_EQ(found[n].nans, faults[n].nans) << to_string(dtype) << " piece " << n;
        EXPECT_EQ(found[n].infs, faults[n].infs) << to_string(dtype) << " piece " << n;
      }
    }
  }
}

TEST_F(Jobs, UnpackAndFingerprintAgree) {
  for (const DType dtype : kFloatingTypes) {
    SCOPED_TRACE(to_string(dtype));
    expect_as_on_cpu([&](const Target& target, DeviceOps& ops, const PieceList& pieces) {
      const Buffer packed = random_buffer(target, dtype, pieces.room, 1);
      const Buffer tensor = random_buffer(target, dtype, pieces.room, 2);
      ChunkList list;
      for (const auto& [from, to, count] : pieces.all) {
        add_chunks(list.chunks, {whole(tensor), to, count, from});
      }
      ops.unpack(list, packed.view().data);
      const u64 print = ops.fingerprint(list);
      return joined(tensor.download(), {1.0 * (print >> 32), 1.0 * static_cast<u32>(print)});
    });
  }
}

TEST_F(Jobs, EveryCopyAgrees) {
  const auto check = [](math::Copy how, DType to_type, DType from_type) {
    SCOPED_TRACE(to_string(from_type) + " to " + to_string(to_type));
    const auto scenario = [&](const Target& target, DeviceOps& ops, const PieceList& pieces) {
      const Buffer source = random_buffer(target, from_type, pieces.room, 1);
      const Buffer sink = random_buffer(target, to_type, pieces.room, 2);
      ChunkList list;
      ChunkList back;
      for (const auto& [from, to, count] : pieces.all) {
        add_copy(list, {whole(sink), to}, {whole(source), from}, count);
        add_copy(back, {whole(source), from}, {whole(sink), to}, count / 2);
      }
      // Half of the weights then match their masters, and the other half count as edited.
      if (how == math::Copy::from_weights) ops.copy(back, math::Copy::to_weights, 1);
      ops.copy(list, how, how == math::Copy::scaled ? 0.3 : 1);
      ops.finish();
      return sink.download();
    };
    expect_as_on_cpu(scenario, to_type == DType::bfloat16 || from_type == DType::bfloat16);
  };
  for (const DType to : kFloatingTypes) {
    for (const DType from : kFloatingTypes) check(math::Copy::scaled, to, from);
  }
  for (const DType half : kHalfTypes) {
    check(math::Copy::to_weights, half, DType::float32);
    check(math::Copy::from_weights, DType::float32, half);
  }
}

TEST_F(Jobs, ScalingInPlaceTouchesEachElementOnce) {
  expect_as_on_cpu([](const Target& target, DeviceOps& ops, const PieceList& pieces) {
    const Buffer tensor = random_buffer(target, DType::bfloat16, pieces.room, 1);
    ChunkList list;
    for (const Piece& p : pieces.all)
      add_copy(list, {whole(tensor), p.to}, {whole(tensor), p.to}, p.count);
    ops.copy(list, math::Copy::scaled, 0.3);
    ops.finish();
    return tensor.download();
  });
}

TEST_F(Jobs, MeansAgreeForAnyNumberOfPartsAtAnyStride) {
  for (const DType dtype : kFloatingTypes) {
    for (const int ranks : {1, 3, 4, 9}) {
      SCOPED_TRACE(to_string(dtype) + " from " + std::to_string(ranks));
      const auto scenario = [&](const Target& target, DeviceOps& ops, const PieceList& pieces) {
        const i64 stride = pieces.room + (ranks % 2 == 0 ? 0 : ranks);
        const Buffer parts = random_buffer(target, dtype, ranks * stride, 1);
        // A sum of negative zeros is one too.
        parts.strided({ranks}, {stride}, pieces.all[1].from + 24).fill(-0.0);
        const Buffer wide = random_buffer(target, real_dtype(dtype), pieces.room, 2);
        const Buffer narrow = random_buffer(target, dtype, stride + 16, 3);
        ChunkList list;
        for (i32 n = 0; n < std::ssize(pieces.all); ++n) {
          const auto [from, to, count] = pieces.all[n];
          add_chunks(list.chunks, {whole(wide), to, count, from, n % 3 == 0 ? 1 : 0});
        }
        ops.wide_mean({parts.view().data, dtype, ranks, stride, ranks + 2}, list);
        ops.mean(parts.view().data, ranks, stride, dtype,
                 narrow.strided({}, {}, ranks % 4).view().data, 1);
        ops.finish();
        return joined(wide.download(), narrow.download());
      };
      expect_as_on_cpu(scenario, ranks == 3);
    }
  }
}

// Under AddressSanitizer, a load of the aligned word around a tensor's last element fails.
TEST_F(Jobs, AShiftedSourceIsNotReadPastItsEnd) {
  for (i64 count = 40; count < 48; ++count) {
    const Target gpu = cuda_target(false);
    const Buffer tensor = random_buffer(gpu, DType::bfloat16, count, 1);
    const Buffer packed(gpu, DType::bfloat16, {count + 3});
    ChunkList list;
    add_chunks(list.chunks, {whole(tensor), 0, count, 3});
    make_device_ops(gpu.device, {})->pack(list, packed.view().data, nullptr);
    EXPECT_TRUE(same(packed.download(), joined({0, 0, 0}, tensor.download()))) << count;
  }
}

}  // namespace
}  // namespace halfstep::test
