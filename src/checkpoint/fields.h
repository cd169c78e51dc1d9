// The values that a manifest and a file's header have in common, read from JSON that may be
// damaged.
#pragma once

#include "checkpoint/json.h"
#include "checkpoint/manifest.h"
#include "checkpoint/safetensors.h"

namespace halfstep::checkpoint {

inline const std::string& name_of(const Field& field) {
  field.expect(!field.text().empty() && field.text().size() <= kMostNameBytes,
               "a name of 1 to 4096 bytes");
  return field.text();
}

inline ElementType type_of(const Field& field) {
  const auto type = element_type(field.text());
  if (!type) field.fail("is no known type");
  return *type;
}

inline std::vector<i64> shape_of(const Field& field) {
  std::vector<i64> shape;
  for (const Field& size : field.items(kMostDims)) shape.push_back(size.count());
  field.expect(is_within_limits(shape), "of at most 2^48 elements");
  return shape;
}

/// The name, kind, shape, dtype and aliases, which all versions store alike.
Record described_record(const Field& field);
/// Reads the slots, after the record's rule.
void read_slots(const Field& field, const Manifest& manifest, Record& record);
/// The part, step, phase and group, which all versions store alike.
Piece described_piece(const Field& field, const Record& record, const Manifest& manifest);

/// Reads version 1's `tensors` into the manifest, with each piece under its file.
void read_version_1_tensors(const Field& tensors, Manifest& manifest);

}  // namespace halfstep::checkpoint
