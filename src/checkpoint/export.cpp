// Exports a checkpoint's model as one safetensors file.
#include <halfstep/checkpoint.h>

#include <algorithm>
#include <atomic>
#include <random>

#include "checkpoint/archive.h"
#include "checkpoint/pieces.h"
#include "comm/collectives.h"
#include "core/cursor.h"
#include "core/paths.h"
#include "core/text.h"

namespace halfstep {
namespace checkpoint {
namespace {

/// The array that a tensor is exported as. A complex one keeps its type.
Array exported_array(const Record& record, std::optional<DType> dtype) {
  if (!record.complex) {
    return {dtype && record.type.converts ? element_type(*dtype) : record.type, record.shape};
  }
  require<CheckpointError>(record.type.carrier == DType::float32, "'", record.name,
                           "' is complex with parts of ", record.type.name,
                           ", and safetensors has only complex64.");
  return {element_type("C64").value(), {record.shape.begin(), record.shape.end() - 1}};
}

std::optional<Header> header_if_safetensors(const Path& path) {
  const u64 bytes = open_to_read(path).size();
  try {
    const auto folder = Volume::at(absolute(path).parent_path());
    return parse_header(read_header(*folder, path.filename(), bytes), bytes, path);
  } catch (const CheckpointError&) {
    return std::nullopt;
  }
}

/// A rank's file has the id of its save, or in version 1 a fingerprint under each array's name.
bool is_rank_file(const Header& header) {
  return std::ranges::any_of(header.metadata, [&](const auto& note) {
    return (note.first == kSaveKey || header.arrays.contains(note.first)) && from_hex(note.second);
  });
}

void check_target(const Volume& volume, const Manifest& manifest, const Path& file) {
  std::error_code error;
  require(file.has_filename() && !is_directory(file, error), "'", file.native(),
          "' is a folder. Name the file to write.");
  const auto is_it = [&](const std::string& name) {
    return equivalent(Path(volume.path(name)), file, error);
  };
  require(!is_it(kManifestName) && std::ranges::none_of(manifest.files, is_it, &StoredFile::name),
          "'", file.native(), "' is a part of the checkpoint.");
  if (!would_replace_data(file)) return;
  const auto old = header_if_safetensors(file);
  // A safetensors file may be damaged, or have types that halfstep does not know.
  const bool same_kind = old ? !is_rank_file(*old) : file.extension() == ".safetensors";
  require(same_kind, "The export would overwrite '", file.native(), "', which is ",
          old ? "a part of another checkpoint" : "not a safetensors file",
          ". Name another file, or remove that one.");
}

/// The tensor that holds the average of `plain`. A buffer's is a tensor of its own.
StoredTensor with_average(const Catalog& catalog, StoredTensor plain) {
  if (plain.record.kind != TensorKind::buffer) return plain;
  const auto& records = catalog.manifest().records;
  const auto found =
      std::ranges::find(records, cat(plain.record.name, "/", math::kAverage), &Record::name);
  if (found == records.end()) return plain;
  StoredTensor average = catalog.whole(found - records.begin())[0];
  require<CheckpointError>(average.record.shape == plain.record.shape &&
                               !average.record.slots.empty() && average.record.type.converts &&
                               plain.record.type.converts,
                           "The average of '", plain.record.name, "' is not of the whole buffer.");
  return average;
}

void write_array(Archive& archive, const StoredTensor& tensor, std::size_t slot, const Array& array,
                 const NewFile& out, u64 start, StagerPool& stagers) {
  const Record& record = tensor.record;
  const ElementType& from = record.slots[slot].type;
  const ElementType& to = record.complex ? record.type : array.type;
  std::atomic<u64> fingerprint = 0;
  archive.read(
      tensor, slot, whole_part(record.shape), stagers, [&](const Batch& batch, HostStager& stager) {
        void* values = stager.room(batch.count * to.size(), 0);
        for (const Move& move : batch.moves) {
          fingerprint += fingerprint_of(move.source, from, move.count, move.global);
          convert(move.source, from.carrier, move.count,
                  at_offset<char>(values, (move.local - batch.first) * to.size()), to.carrier,
                  record.rounding());
        }
        out.write(start + array.offset + batch.first * to.size(), values, batch.count * to.size());
      });
  if (fingerprint != tensor.fingerprints[slot]) archive.blame(tensor, slot, stagers);
}

}  // namespace
}  // namespace checkpoint

u64 export_model(const std::filesystem::path& folder, const std::filesystem::path& target,
                 std::optional<DType> dtype, const Progress& progress, bool averages) {
  using namespace checkpoint;
  require(dtype.value_or(DType::float32) <= DType::float64, "A model cannot be exported as ",
          dtype.value_or(DType::float32), ".");
  const Path file = local_path(target);
  const auto volume = Volume::at(folder);
  Alone alone;
  const Catalog catalog(alone, *volume);
  const Manifest& manifest = catalog.manifest();
  check_target(*volume, manifest, file);
  const auto has_average = [](const Record& record) {
    const auto slot = record.slot_named(math::kAverage);
    return slot && !record.slots[*slot].coded();
  };
  require<CheckpointError>(!averages || std::ranges::any_of(manifest.records, has_average),
                           "The checkpoint '", folder.native(), "' has no EMA.");
  std::map<std::string, std::size_t> records;
  for (std::size_t index = 0; index < manifest.records.size(); ++index) {
    const Record& record = manifest.records[index];
    if (record.kind < TensorKind::state && !record.slots.empty())
      records.emplace(record.name, index);
  }
  Header header;
  u64 alias_bytes = 0;
  for (const auto& [name, index] : records) {
    // Of a buffer that differed between ranks, this is the lowest rank's.
    const Record record = catalog.whole(index)[0].record;
    header.arrays[name] = exported_array(record, dtype);
    alias_bytes += record.aliases.size() * name.size();
    require<CheckpointError>(alias_bytes <= kMostHeaderBytes, "The aliases in '", folder.native(),
                             "' do not fit a header of at most ", kMostHeaderBytes, " bytes.");
    // Record tied weights as safetensors.torch.save_model does.
    for (const std::string& alias : record.aliases) header.metadata[alias] = name;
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
  Archive archive(*volume, manifest);
  u64 done = 0;
  for (const auto& [name, index] : records) {
    const Array& array = header.arrays[name];
    StoredTensor tensor = catalog.whole(index)[0];
    if (averages) tensor = with_average(catalog, std::move(tensor));
    const bool is_averaged = averages && has_average(tensor.record);
    write_array(archive, tensor, is_averaged ? tensor.record.slot_named(math::kAverage).value() : 0,
                array, out, start.size(), stagers);
    done += array.bytes();
    if (progress) progress(done, total);
  }
  out.publish();
  sync_folder(parent);
  return start.size() + total;
}

}  // namespace halfstep
