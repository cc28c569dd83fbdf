#include "ring/shrink_guard.hpp"

#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>

#include <atomic>
#include <cerrno>
#include <cstdint>
#include <new>
#include <utility>

namespace stepwire {

// Spans are reused and never freed, so that the handler can walk the list without a lock.
struct ShrinkGuard::Span {
  std::atomic<bool> taken{true};
  std::atomic<uintptr_t> begin{0}, end{0};  // `begin` is set last, and is 0 while there is none.
  Span* next = nullptr;
};

namespace {

using Span = ShrinkGuard::Span;

std::atomic<Span*> first_span{nullptr};
struct sigaction earlier;

bool replace_with_zeros(uintptr_t address) noexcept {
  for (const Span* span = first_span; span; span = span->next) {
    const uintptr_t begin = span->begin, end = span->end;
    // Another thread may have reused the span between those two loads.
    if (!begin || address < begin || address >= end || span->begin != begin) continue;
    return mmap(reinterpret_cast<void*>(begin), end - begin, PROT_READ | PROT_WRITE,
                MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE, -1, 0) != MAP_FAILED;
  }
  return false;
}

void pass_on(int number, siginfo_t* info, void* context) noexcept {
  if (earlier.sa_handler == SIG_DFL || earlier.sa_handler == SIG_IGN) {
    // A fault comes again when we return. One that kill() sent does not.
    sigaction(number, &earlier, nullptr);
    raise(number);
  } else if (earlier.sa_flags & SA_SIGINFO) {
    earlier.sa_sigaction(number, info, context);
  } else {
    earlier.sa_handler(number);
  }
}

void on_bus_error(int number, siginfo_t* info, void* context) noexcept {
  const int interrupted_errno = errno;
  const auto address = reinterpret_cast<uintptr_t>(info->si_addr);
  if (info->si_code != BUS_ADRERR || !replace_with_zeros(address)) pass_on(number, info, context);
  errno = interrupted_errno;
}

bool install_handler() noexcept {
  // A forked child has none of the mappings, and may use their addresses for something else.
  pthread_atfork(nullptr, nullptr, [] {
    for (Span* span = first_span; span; span = span->next) span->begin = 0;
  });
  struct sigaction ours = {};
  ours.sa_sigaction = on_bus_error;
  ours.sa_flags = SA_SIGINFO | SA_ONSTACK;
  return !sigaction(SIGBUS, nullptr, &earlier) && !sigaction(SIGBUS, &ours, nullptr);
}

Span* take_span() noexcept {
  for (Span* span = first_span; span; span = span->next) {
    if (!span->taken && !span->taken.exchange(true)) return span;
  }
  Span* const span = new (std::nothrow) Span;
  while (span && !first_span.compare_exchange_weak(span->next, span)) {
  }
  return span;
}

}  // namespace

bool ShrinkGuard::cover(char* base, size_t bytes) noexcept {
  static const bool installed = install_handler();
  release();
  if (!installed || !(span_ = take_span())) return false;
  span_->end = reinterpret_cast<uintptr_t>(base + bytes);
  span_->begin = reinterpret_cast<uintptr_t>(base);
  return true;
}

void ShrinkGuard::release() noexcept {
  if (Span* const span = std::exchange(span_, nullptr)) {
    span->begin = 0;
    span->taken = false;
  }
}

}  // namespace stepwire
