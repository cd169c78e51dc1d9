// Exports a checkpoint's model as one safetensors file.
#include <halfstep/checkpoint.h>

#include <algorithm>
#include <atomic>
#include <random>

#include "checkpoint/archive.h"
#include "core/cursor.h"
#include "core/paths.h"
#include "core/text.h"

namespace halfstep {
namespace checkpoint {
namespace {

/// The model's records by name. For a buffer that differed between ranks, the lowest rank's.
std::map<std::string, const Record*> model_of(const Manifest& manifest) {
  std::map<std::string, const Record*> records;
  for (const Record& record : manifest.records) {
    if (record.kind >= TensorKind::state) continue;
    const Record*& kept = records[record.name];
    if (kept == nullptr || record.rank < kept->rank) kept = &record;
  }
  return records;
}

std::optional<Header> header_if_safetensors(const Path& path) {
  const Descriptor file = open_to_read(path);
  try {
    return parse_header(read_header(file), file.size(), path);
  } catch (const CheckpointError&) {
    return std::nullopt;
  }
}

/// A rank's file has a fingerprint under the name of each array.
bool is_rank_file(const Header& header) {
  return std::ranges::any_of(header.metadata, [&](const auto& note) {
    return header.arrays.contains(note.first) && from_hex(note.second);
  });
}

void check_target(const Archive& archive, const Path& file) {
  std::error_code error;
  require(file.has_filename() && !is_directory(file, error), "'", file.native(),
          "' is a folder. Name the file to write.");
  const auto is_it = [&](const std::string& name) {
    return equivalent(archive.folder() / name, file, error);
  };
  require(!is_it(kManifestName) &&
              std::ranges::none_of(archive.manifest().files, is_it, &StoredFile::name),
          "'", file.native(), "' is a part of the checkpoint.");
  if (!would_replace_data(file)) return;
  const auto old = header_if_safetensors(file);
  // A safetensors file may be damaged, or have types that halfstep does not know.
  const bool same_kind = old ? !is_rank_file(*old) : file.extension() == ".safetensors";
  require(same_kind, "The export would overwrite '", file.native(), "', which is ",
          old ? "a part of another checkpoint" : "not a safetensors file",
          ". Name another file, or remove that one.");
}

void write_array(Archive& archive, const Record& record, const Array& array, const NewFile& out,
                 u64 start, StagerPool& stagers) {
  const Slot& slot = record.slots[0];
  const std::size_t size = array.type.size();
  std::atomic<u64> fingerprint = 0;
  archive.read(record, slot, whole_part(record.shape), stagers,
               [&](const Batch& batch, HostStager& stager) {
                 void* values = stager.room(batch.count * size, 0);
                 for (const Move& move : batch.moves) {
                   fingerprint += fingerprint_of(move.source, slot.type, move.count, move.global);
                   convert(move.source, slot.type.carrier, move.count,
                           at_offset<char>(values, (move.local - batch.first) * size),
                           array.type.carrier, rounding_of(*record.rule));
                 }
                 out.write(start + array.offset + batch.first * size, values, batch.count * size);
               });
  if (fingerprint != slot.fingerprint) archive.blame(record, slot, stagers);
}

}  // namespace
}  // namespace checkpoint

u64 export_model(const std::filesystem::path& folder, const std::filesystem::path& target,
                 std::optional<DType> dtype, const Progress& progress) {
  using namespace checkpoint;
  require(dtype.value_or(DType::float32) <= DType::float64, "A model cannot be exported as ",
          dtype.value_or(DType::float32), ".");
  const Path file = local_path(target);
  Archive archive(folder);
  archive.check_sizes();
  check_target(archive, file);
  const auto records = model_of(archive.manifest());
  Header header;
  u64 alias_bytes = 0;
  for (const auto& [name, record] : records) {
    archive.check_arrays(*record);
    header.arrays[name] = {dtype && record->type.converts ? element_type(*dtype) : record->type,
                           record->shape};
    alias_bytes += record->aliases.size() * name.size();
    require<CheckpointError>(alias_bytes <= kMostHeaderBytes, "The aliases in '", folder.native(),
                             "' do not fit a header of at most ", kMostHeaderBytes, " bytes.");
    // Record tied weights as safetensors.torch.save_model does.
    for (const std::string& alias : record->aliases) header.metadata[alias] = name;
  }
  header.metadata["format"] = "pt";
  const u64 total = header.lay_out();
  const std::string start = header.print();

  const Path parent = file.has_parent_path() ? file.parent_path() : ".";
  make_folder(parent);
  NewFile out(file, cat(file.native(), ".", std::random_device()(), ".draft"),
              start.size() + total);
  out.write(0, start.data(), start.size());
  StagerPool stagers(0, nullptr);
  u64 done = 0;
  for (const auto& [name, record] : records) {
    const Array& array = header.arrays[name];
    write_array(archive, *record, array, out, start.size(), stagers);
    done += array.bytes();
    if (progress) progress(done, total);
  }
  out.publish();
  sync_folder(parent);
  return start.size() + total;
}

}  // namespace halfstep
