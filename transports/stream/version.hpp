// There is one version of the frames, and two sides that differ in it refuse each other.
#pragma once

#include "transports/stream/link.hpp"

namespace stepwire {

// In every version, each side's first frame starts with these fields, whatever follows them.
struct Preamble {
  char magic[8] = {'s', 't', 'e', 'p', 'w', 'i', 'r', 'e'};
  uint32_t version = 6;
};
static_assert(sizeof(Preamble) == 12);

enum class Side { kClient, kServer };

// Throws STEPWIRE_UNSUPPORTED if the first frame from `sender` shows it to have another version.
void check_version(const ShortFrame& first, Side sender);

}  // namespace stepwire
