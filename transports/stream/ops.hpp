// The operations of the frames that transports send for themselves. The server's operations, which
// take the numbers in between, are in wire/_codes.pxd.
#pragma once

#include <cstdint>

namespace stepwire {

inline constexpr uint16_t kHelloOp = 1, kProofOp = 2;
inline constexpr uint16_t kRdmaOfferOp = 256, kRdmaRingOp = 257;
inline constexpr uint16_t kMessageOp = 258;

}  // namespace stepwire
