#include "table/slabs.hpp"

#include <sys/mman.h>

#include <bit>

namespace stepwire {
namespace {

constexpr size_t kPageBytesMax = size_t{64} << 10;  // The largest base page, on aarch64.
// A slab is so large that the part after its last whole huge page hardly counts.
constexpr size_t kSlabBytesMin = size_t{16} << 20;

}  // namespace

Slabs::Slabs(size_t item_bytes, Budget* budget) noexcept
    : item_bytes_(item_bytes),
      budget_(budget),
      shift_(std::bit_width((kSlabBytesMin - 1) / item_bytes)),
      mask_((1u << shift_) - 1) {}

Slabs::~Slabs() {
  // Empty slabs may end on any thread, and must then leave the budget alone.
  if (bytes()) budget_->used -= bytes();
  for (size_t i = 0; i < slab_count_; ++i) munmap(slabs_[i], slab_bytes());
}

size_t Slabs::slab_bytes() const noexcept { return round_up(item_bytes_ << shift_, kPageBytesMax); }

uint32_t Slabs::take() noexcept {
  if (free_word_count_) {
    const uint32_t word = free_words_[free_word_count_ - 1];
    const uint32_t item = 64 * word + std::countr_zero(free_bits_[word]);
    free_word_count_ -= !(free_bits_[word] &= free_bits_[word] - 1);
    ++size_;
    return item;
  }
  if (never_used_ == kItemsMax) return kNone;
  if (const size_t word = never_used_ / 64; never_used_ % 64 == 0) {
    if (!free_bits_.reserve(word + 1, word) || !free_words_.reserve(word + 1)) return kNone;
    free_bits_[word] = 0;
  }
  if ((never_used_ >> shift_) == slab_count_ && !map_slab()) return kNone;
  if (!budget_->charge(item_bytes_)) return kNone;
  ++size_;
  return never_used_++;
}

void Slabs::give(uint32_t item) noexcept {
  if (!free_bits_[item / 64]) free_words_[free_word_count_++] = item / 64;
  free_bits_[item / 64] |= uint64_t{1} << item % 64;
  --size_;
}

bool Slabs::map_slab() noexcept {
  if (!slabs_.reserve(slab_count_ + 1, slab_count_)) return false;
  const size_t bytes = slab_bytes();
  void* mapped = mmap(nullptr, bytes + kHugePageBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return false;
  const uintptr_t address = reinterpret_cast<uintptr_t>(mapped);
  const size_t lead = round_up(address, kHugePageBytes) - address;
  char* slab = static_cast<char*>(mapped) + lead;
  if (lead) munmap(mapped, lead);
  munmap(slab + bytes, kHugePageBytes - lead);
  // The very start stays in small pages, so that a table of a few rows costs a few pages.
  const size_t small = slab_count_ == 0 ? kHugePageBytes : 0;
  if (small) madvise(slab, small, MADV_NOHUGEPAGE);  // The system may be set to `always`.
  madvise(slab + small, bytes - small, MADV_HUGEPAGE);
  slabs_[slab_count_++] = slab;
  return true;
}

}  // namespace stepwire
