#include "monitor/growth.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>

#include "comm/collectives.h"
#include "comm/wire.h"
#include "monitor/messages.h"

namespace halfstep::monitor {
namespace {

std::string bytes_of(const Growth& part) {
  Writer writer;
  writer.text(part.name);
  writer.number(bit_cast<i64>(part.norm));
  writer.number(bit_cast<i64>(part.usual.value_or(-1)));
  return writer.bytes();
}

std::vector<Growth> parts_in(const std::vector<std::string>& messages) {
  std::vector<Growth> parts;
  for (const std::string& message : messages) {
    for (Reader reader(message); !reader.done();) {
      parts.push_back({std::string(reader.text()), bit_cast<double>(reader.number())});
      if (const auto usual = bit_cast<double>(reader.number()); usual >= 0)
        parts.back().usual = usual;
    }
  }
  return parts;
}

}  // namespace

std::vector<Growth> most_grown(const std::vector<Growth>& parts) {
  std::map<std::string_view, Growth> wholes;
  for (const Growth& part : parts) {
    const auto [found, fresh] = wholes.emplace(part.name, part);
    if (fresh) continue;
    Growth& whole = found->second;
    whole.norm = std::hypot(whole.norm, part.norm);
    if (part.usual) whole.usual = std::hypot(whole.usual.value_or(0), *part.usual);
  }
  const auto rise = [](const Growth& tensor) { return tensor.norm - tensor.usual.value_or(0); };
  std::vector<Growth> grown;
  for (const auto& [name, whole] : wholes) {
    if (rise(whole) > 0) grown.push_back(whole);
  }
  std::ranges::stable_sort(grown, std::greater{}, rise);
  grown.resize(smaller(grown.size(), kMostNamed));
  return grown;
}

std::vector<Growth> most_grown(const std::vector<Growth>& parts, Communicator& group) {
  // Each name's parts meet on one rank, so no rank handles all.
  std::vector<std::string> out(group.size());
  for (const Growth& part : parts) out[hash_of(part.name) % out.size()] += bytes_of(part);
  std::string own;
  for (const Growth& whole : most_grown(parts_in(exchange_texts(group, out))))
    own += bytes_of(whole);
  return most_grown(parts_in(gather_texts(group, own)));
}

}  // namespace halfstep::monitor
