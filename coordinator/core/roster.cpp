#include "coordinator/core/roster.hpp"

#include <new>
#include <utility>

namespace stepwire {

bool Roster::reserve(uint32_t world) noexcept {
  if (!reserved_ || reserved_world_ != world) reserved_.reset(new (std::nothrow) Seat[world]());
  reserved_world_ = world;
  return reserved_ != nullptr;
}

void Roster::reset(int64_t staleness) noexcept {
  seats_ = std::move(reserved_);
  world_ = reserved_world_;
  taken_ = closed_ = slowest_seats_ = 0;
  open_tickets_ = 0;
  staleness_ = staleness;
  slowest_ = INT64_MAX;
}

void Roster::take(uint32_t rank, uint64_t ticket, uint64_t client, int64_t steps,
                  uint64_t series) noexcept {
  Seat& seat = seats_[rank];
  const Seat before = seat;
  if (before.ticket && before.closed) --closed_;
  if (!before.ticket && ++taken_ == world_) ++changes_;
  open_tickets_ += ticket - (before.closed ? 0 : before.ticket);
  seat.ticket = ticket;
  seat.client = client;
  seat.steps = steps;
  seat.series = series;
  seat.closed = false;
  if (!has_staleness()) return;
  if (steps < slowest_) {
    slowest_ = steps;
    slowest_seats_ = 1;
    return;
  }
  if (steps == slowest_) ++slowest_seats_;
  if (before.ticket && !before.closed) leave_slowest(before.steps);
}

void Roster::close(uint32_t rank) noexcept {
  seats_[rank].closed = true;
  ++closed_;
  open_tickets_ -= seats_[rank].ticket;
  leave_slowest(seats_[rank].steps);
}

void Roster::set_steps(uint32_t rank, int64_t steps) noexcept {
  leave_slowest(std::exchange(seats_[rank].steps, steps));
}

// Notes that an open seat which had `steps` has moved on, or has closed.
void Roster::leave_slowest(int64_t steps) noexcept {
  if (!has_staleness() || steps != slowest_ || --slowest_seats_) return;
  // This search runs once for each step of the slowest, which is constant work for a rank's step.
  slowest_ = INT64_MAX;
  for (uint32_t rank = 0; rank < world_; ++rank) {
    const Seat& seat = seats_[rank];
    if (!seat.ticket || seat.closed || seat.steps > slowest_) continue;
    if (seat.steps < std::exchange(slowest_, seat.steps)) slowest_seats_ = 0;
    ++slowest_seats_;
  }
  ++changes_;
}

}  // namespace stepwire
