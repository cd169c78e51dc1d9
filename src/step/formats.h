// What each format stores, and where it can be used.
#pragma once

#include "layout/entry.h"

namespace halfstep {

/// Of what a weight lacks of its master, if that is kept.
std::optional<DType> master_dtype(DType weight, const Format& format, bool external);

/// Whether a step rounds anything by chance.
bool is_lean(const Entry& entry);
/// Throws ArgumentError if its format does not go with its type or its formula.
void check_format(const Entry& entry, int formula, const std::string& rule);

}  // namespace halfstep
