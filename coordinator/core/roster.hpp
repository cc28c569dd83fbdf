#pragma once

#include <cstdint>
#include <memory>

namespace stepwire {

// A rank's place in a session. In a raw session, only `closed` is used.
struct Seat {
  uint64_t ticket;      // The newest open of this seat drew it. It is 0 until there is one.
  uint64_t client;      // The client that sent that open.
  uint64_t connection;  // The newest connection that has used the ticket.
  bool connected, closed;

  // The rest is for the asynchronous modes, in which each seat counts its own steps.
  int64_t steps;
  uint64_t series;       // The ticket of the open from which `steps` counts.
  int64_t pending_step;  // The step whose chunks are being collected.
};

// The ranks of one session: who has each seat, who has closed, and who is slowest.
class Roster {
 public:
  static constexpr int64_t kUnbounded = -1;

  // Takes the memory for reset(), and leaves the seats as they are. False when memory is short.
  [[nodiscard]] bool reserve(uint32_t world) noexcept;
  // Starts again with the empty seats of the last reserve(). A rank may be at most `staleness`
  // steps ahead of the slowest.
  void reset(int64_t staleness) noexcept;

  Seat& operator[](uint32_t rank) noexcept { return seats_[rank]; }
  const Seat& operator[](uint32_t rank) const noexcept { return seats_[rank]; }
  uint32_t closed_ranks() const noexcept { return closed_; }
  bool all_closed() const noexcept { return closed_ == world_; }
  bool all_taken() const noexcept { return taken_ == world_; }

  // Gives the seat to a new open, which has yet to connect to it.
  void take(uint32_t rank, uint64_t ticket, uint64_t client, int64_t steps,
            uint64_t series) noexcept;
  void close(uint32_t rank) noexcept;
  void set_steps(uint32_t rank, int64_t steps) noexcept;

  // The stamp stands for the ranks that have not closed and for their tickets, and is never 0.
  uint64_t stamp() const noexcept { return open_tickets_ << 1 | 1; }

  bool has_staleness() const noexcept { return staleness_ != kUnbounded; }
  // The fewest steps of any seat that is taken and not closed. Only a staleness has it kept.
  int64_t slowest() const noexcept { return slowest_; }
  bool is_too_far_ahead(int64_t step) const noexcept {
    return has_staleness() && step - slowest_ > staleness_;
  }

  // The count grows whenever something here may have ended a reply's wait.
  uint64_t changes() const noexcept { return changes_; }

 private:
  void leave_slowest(int64_t steps) noexcept;

  std::unique_ptr<Seat[]> seats_, reserved_;
  uint32_t reserved_world_ = 0, world_ = 0, taken_ = 0, closed_ = 0;
  int64_t staleness_ = kUnbounded;
  int64_t slowest_ = INT64_MAX;
  uint32_t slowest_seats_ = 0;
  uint64_t open_tickets_ = 0;  // The sum of the tickets of the seats that have not closed.
  uint64_t changes_ = 0;
};

}  // namespace stepwire
