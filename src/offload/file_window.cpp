#include "offload/file_window.h"

#include <algorithm>
#include <array>
#include <bit>
#include <condition_variable>
#include <thread>

#include "backend/cpu/cpu_backend.h"
#include "core/cursor.h"

namespace halfstep::offload {
namespace {

constexpr u64 kPage = StateFile::kPage;
// A batch has at least a granule of the widest state. Larger batches make a disk no faster, and
// leave it idle for longer at the start and the end of a step.
constexpr i64 kLeastBatchBytes = i64{2} << 20;
constexpr i64 kMostBatchBytes = i64{32} << 20;
constexpr i64 kMostBuffers = 16;

/// The pages that hold an array that starts at `start`.
std::pair<u64, u64> pages_of(u64 start, i64 count, std::size_t size, i64 per) {
  const u64 end = start + divide_up(count, per) * size;
  return {start / kPage * kPage, (end + kPage - 1) / kPage * kPage};
}

std::size_t paged_bytes(const Segment& segment, const Operand& /*gradient*/) {
  std::size_t bytes = 0;
  for_each_array(segment, [&](const void* array, std::size_t size, i64 per) {
    const auto [begin, end] =
        pages_of(std::bit_cast<std::uintptr_t>(array), segment.count, size, per);
    bytes += end - begin;
  });
  return bytes;
}

/// How many batches each of three threads has finished. The first error stops them all.
class Pipeline {
 public:
  enum Stage : std::uint8_t { read, visit, write };

  /// For each batch, waits until `earlier` has finished `needed(batch)`, and calls `work(batch)`.
  template <class Needed, class Work>
  void run(Stage stage, std::size_t batches, Stage earlier, const Needed& needed,
           const Work& work) {
    try {
      for (std::size_t batch = 0; batch < batches; ++batch) {
        std::unique_lock lock(mutex_);
        changed_.wait(lock, [&] { return error_ || finished_[earlier] >= needed(batch); });
        if (error_) return;
        lock.unlock();
        work(batch);
        lock.lock();
        ++finished_[stage];
        changed_.notify_all();
      }
    } catch (...) {
      fail();
    }
  }

  /// Call in a handler.
  void fail() {
    const std::scoped_lock lock(mutex_);
    if (!error_) error_ = std::current_exception();
    changed_.notify_all();
  }

  /// Call once the threads have ended.
  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::array<std::size_t, 3> finished_{};
  std::exception_ptr error_;
};

}  // namespace

// One batch's worth of the window is left for the tables.
FileWindow::FileWindow(const StateFile& file, i64 window_bytes)
    : file_(file),
      batch_bytes_(std::clamp(window_bytes / 8, kLeastBatchBytes, kMostBatchBytes)),
      buffers_(std::min(window_bytes / static_cast<i64>(batch_bytes_) - 1, kMostBuffers)) {}

void FileWindow::release() {
  memory_.reset();
  bytes_ = 0;
}

void FileWindow::find_extents(Batch& batch) const {
  std::vector<Extent> all;
  for (const Segment& segment : batch.pass.segments) {
    for_each_array(segment, [&](const void* array, std::size_t size, i64 per) {
      if (const auto offset = file_.offset_of(array)) {
        const auto [begin, end] = pages_of(*offset, segment.count, size, per);
        all.push_back({begin, end});
      }
    });
  }
  std::ranges::sort(all, {}, &Extent::begin);
  for (const Extent& extent : all) {
    if (batch.extents.empty() || extent.begin > batch.extents.back().end) {
      batch.extents.push_back({extent.begin, extent.begin, batch.bytes});
    }
    Extent& last = batch.extents.back();
    last.end = std::max(last.end, extent.end);
    batch.bytes = last.place + (last.end - last.begin);
  }
}

std::vector<FileWindow::Batch> FileWindow::plan(const Pass& pass) const {
  std::vector<Batch> batches;
  // Muon cuts segments anywhere, so two batches may share the first or last page of an extent.
  std::map<u64, std::size_t> written_after;
  for (PassCutter cutter(pass); !cutter.done();) {
    Batch& batch = batches.emplace_back();
    cutter.next(batch.pass, batch_bytes_, paged_bytes);
    find_extents(batch);
    batch.after = batches.size() - std::min(batches.size(), buffers_);
    for (const Extent& extent : batch.extents) {
      batch.after =
          std::max({batch.after, written_after[extent.begin], written_after[extent.end - kPage]});
      written_after[extent.begin] = written_after[extent.end - kPage] = batches.size();
    }
  }
  return batches;
}

void FileWindow::relocate(Batch& batch, char* buffer) const {
  for (Segment& segment : batch.pass.segments) {
    for_each_array(segment, [&](void*& array, std::size_t /*size*/, i64 /*per*/) {
      if (const auto offset = file_.offset_of(array)) {
        const Extent& extent =
            *std::prev(std::ranges::upper_bound(batch.extents, *offset, {}, &Extent::begin));
        array = buffer + extent.place + (*offset - extent.begin);
      }
    });
  }
}

void FileWindow::run(const Pass& pass, bool writes, const VisitBatch& visit) {
  file_.check_process();
  file_.unmap_pages();
  std::vector<Batch> batches = plan(pass);
  std::size_t each = 0;
  for (const Batch& batch : batches) each = std::max(each, batch.bytes);
  if (const std::size_t bytes = each * std::min(buffers_, batches.size()); bytes > bytes_) {
    release();
    memory_ = cpu::allocate_unshared(bytes, 0);
    bytes_ = bytes;
  }
  const auto buffer = [&](std::size_t b) {
    return at_offset<char>(memory_.get(), b % buffers_ * each);
  };
  const auto transfer = [&](std::size_t b, auto how) {
    for (const auto& [begin, end, place] : batches[b].extents)
      (file_.*how)(begin, {buffer(b) + place, end - begin});
  };

  Pipeline pipeline;
  const auto its_own = [](std::size_t b) { return b + 1; };
  const auto read_ahead = [&] {
    pipeline.run(
        Pipeline::read, batches.size(), Pipeline::write,
        [&](std::size_t b) { return batches[b].after; },
        [&](std::size_t b) { transfer(b, &StateFile::read); });
  };
  const auto write_behind = [&] {
    pipeline.run(Pipeline::write, batches.size(), Pipeline::visit, its_own, [&](std::size_t b) {
      if (writes) transfer(b, &StateFile::write);
    });
  };
  {
    std::array<std::jthread, 2> threads;
    try {
      threads[0] = std::jthread(read_ahead);
      threads[1] = std::jthread(write_behind);
    } catch (const std::system_error&) {
      pipeline.fail();
    }
    pipeline.run(Pipeline::visit, batches.size(), Pipeline::read, its_own, [&](std::size_t b) {
      Pass& batch = batches[b].pass;
      relocate(batches[b], buffer(b));
      batch.layouts = pass.layouts;
      visit(batch);
      batch = {};
    });
  }
  pipeline.rethrow();
}

}  // namespace halfstep::offload
