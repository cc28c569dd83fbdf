#include "base/digests.hpp"

#include <algorithm>
#include <bit>
#include <cstring>

namespace stepwire {
namespace {

// Both hashes start from the fractions of the square roots of the first 8 primes.
constexpr uint64_t kSquareRoots[8] = {0x6a09e667f3bcc908, 0xbb67ae8584caa73b, 0x3c6ef372fe94f82b,
                                      0xa54ff53a5f1d36f1, 0x510e527fade682d1, 0x9b05688c2b3e6c1f,
                                      0x1f83d9abfb41bd6b, 0x5be0cd19137e2179};

// SHA-256 adds the fractions of the cube roots of the first 64 primes, one in each round.
constexpr uint32_t kCubeRoots[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2};

constexpr size_t kShaBlockBytes = 64;

void add_sha256_block(const char* block, uint32_t (&state)[8]) noexcept {
  using std::rotr;
  uint32_t words[64], v[8];
  std::memcpy(words, block, kShaBlockBytes);
  for (int i = 0; i < 16; ++i) words[i] = __builtin_bswap32(words[i]);
  for (int i = 16; i < 64; ++i) {
    const uint32_t far = words[i - 15], near = words[i - 2];
    words[i] = words[i - 16] + (rotr(far, 7) ^ rotr(far, 18) ^ far >> 3) + words[i - 7] +
               (rotr(near, 17) ^ rotr(near, 19) ^ near >> 10);
  }
  std::copy_n(state, 8, v);
  for (int i = 0; i < 64; ++i) {
    const uint32_t choice = (v[4] & v[5]) ^ (~v[4] & v[6]);
    const uint32_t majority = (v[0] & v[1]) ^ (v[0] & v[2]) ^ (v[1] & v[2]);
    const uint32_t first = v[7] + (rotr(v[4], 6) ^ rotr(v[4], 11) ^ rotr(v[4], 25)) + choice +
                           kCubeRoots[i] + words[i];
    const uint32_t second = (rotr(v[0], 2) ^ rotr(v[0], 13) ^ rotr(v[0], 22)) + majority;
    std::copy_backward(v, v + 7, v + 8);
    v[4] += first;
    v[0] = first + second;
  }
  for (int i = 0; i < 8; ++i) state[i] += v[i];
}

std::string sha256(std::string message) {
  const uint64_t bits = __builtin_bswap64(uint64_t{8} * message.size());
  message += '\x80';
  message.append(-(message.size() + sizeof bits) % kShaBlockBytes, '\0');
  message.append(reinterpret_cast<const char*>(&bits), sizeof bits);
  uint32_t state[8];
  for (int i = 0; i < 8; ++i) state[i] = kSquareRoots[i] >> 32;
  for (size_t at = 0; at < message.size(); at += kShaBlockBytes)
    add_sha256_block(&message[at], state);
  for (uint32_t& word : state) word = __builtin_bswap32(word);
  return {reinterpret_cast<const char*>(state), sizeof state};
}

// For each round of BLAKE2b, the order in which it takes a block's 16 words, from the top digit.
constexpr uint64_t kBlakeOrders[10] = {0x0123456789abcdef, 0xea489fd61c02b753, 0xb8c052fdae367194,
                                       0x7931dcbe265a40f8, 0x905724afe1bc683d, 0x2c6a0b834d75fe19,
                                       0xc51fed4a0763928b, 0xdb7ec13950f4862a, 0x6fe9b308c2d714a5,
                                       0xa2847615fb9e3cd0};

void add_blake2b_block(const uint64_t (&words)[16], uint64_t bytes_so_far, bool is_last,
                       uint64_t (&state)[8]) noexcept {
  uint64_t v[16];
  std::copy_n(state, 8, v);
  std::copy_n(kSquareRoots, 8, v + 8);
  v[12] ^= bytes_so_far;
  if (is_last) v[14] = ~v[14];
  for (int round = 0; round < 12; ++round) {
    uint64_t order = kBlakeOrders[round % 10];
    // A round mixes the four columns of a 4 x 4 matrix, and then its four diagonals.
    for (int mix = 0; mix < 8; ++mix) {
      const auto cell = [&](int row) -> uint64_t& {
        return v[4 * row + (mix + row * (mix / 4)) % 4];
      };
      uint64_t &a = cell(0), &b = cell(1), &c = cell(2), &d = cell(3);
      for (const bool second : {false, true}) {
        order = std::rotl(order, 4);
        a += b + words[order & 15];
        d = std::rotr(d ^ a, second ? 16 : 32);
        c += d;
        b = std::rotr(b ^ c, second ? 63 : 24);
      }
    }
  }
  for (int i = 0; i < 8; ++i) state[i] ^= v[i] ^ v[i + 8];
}

}  // namespace

std::string hmac_sha256(std::string_view key, std::string_view message) {
  std::string inner = key.size() > kShaBlockBytes ? sha256(std::string(key)) : std::string(key);
  inner.resize(kShaBlockBytes);
  std::string outer = inner;
  for (char& byte : inner) byte ^= 0x36;
  for (char& byte : outer) byte ^= 0x5c;
  return sha256(outer + sha256(inner.append(message)));
}

uint64_t blake2b_64(std::string_view message) noexcept {
  uint64_t state[8];
  std::copy_n(kSquareRoots, 8, state);
  state[0] ^=
      0x01010000 | sizeof(uint64_t);  // The parameters: no tree, no key, the digest's length.
  size_t done = 0;
  do {
    uint64_t words[16] = {};
    done += message.copy(reinterpret_cast<char*>(words), sizeof words, done);
    add_blake2b_block(words, done, done == message.size(), state);
  } while (done < message.size());
  return state[0];
}

}  // namespace stepwire
