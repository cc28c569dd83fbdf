#include "coordinator/core/coordinator.hpp"

#include "coordinator/core/refusals.hpp"
#include "coordinator/core/requests.hpp"
#include "os/clock.hpp"

namespace stepwire {
namespace {

constexpr size_t kNamedRanksMax = 8;

// Lets go of the lock for as long as the host's sink takes.
struct UnlockedSink {
  static Status apply(void* context, const MergedStep& step, std::string* cause) {
    UnlockedSink& self = *static_cast<UnlockedSink*>(context);
    self.lock.unlock();
    const Status status = self.sink.apply(self.sink.context, step, cause);
    self.lock.lock();
    return status;
  }

  Sink sink;
  std::unique_lock<std::mutex> lock;
};

std::string not_started(uint64_t session) {
  return concat({"no rank has started session ", session});
}

std::string describe_awaited(const Steps& steps, uint64_t session) {
  if (session != steps.session.config.session) return not_started(session);
  std::string ranks;
  size_t count = 0;
  for (uint32_t rank = 0; rank < steps.session.config.world; ++rank) {
    if (!steps.chunks.is_complete(rank) && ++count <= kNamedRanksMax)
      ranks += concat({count > 1 ? ", " : "", rank});
  }
  if (!count) return concat({"step ", steps.session.committed + 1, " is being applied"});
  if (count > kNamedRanksMax) ranks += concat({" and ", grouped(count - kNamedRanksMax), " more"});
  return concat(
      {"step ", steps.session.committed + 1, " awaits rank", count > 1 ? "s " : " ", ranks});
}

}  // namespace

Coordinator::Table::Table(std::string_view name, size_t held_bytes_max)
    : steps(std::string(name), 0, &workspace, {}) {
  workspace.held_bytes_max = held_bytes_max;
}

Coordinator::Table& Coordinator::find_or_add(std::string_view name) {
  if (Table* const found = find(name, 0)) return *found;
  const std::lock_guard lock(mutex_);
  table_added_.notify_all();
  return tables_.try_emplace(std::string(name), name, held_bytes_max_).first->second;
}

Coordinator::Table* Coordinator::find(std::string_view name, int64_t deadline) {
  std::unique_lock lock(mutex_);
  auto found = tables_.end();
  while ((found = tables_.find(name)) == tables_.end()) {
    const int64_t left = deadline - now_ns();
    if (left <= 0) return nullptr;
    table_added_.wait_for(lock, std::chrono::nanoseconds(left));
  }
  if (found->second.applier == pthread_self()) {
    throw Error(STEPWIRE_UNSUPPORTED,
                {"apply cannot call exchange, or the rest of the coordinator, on its own table"});
  }
  return &found->second;
}

int64_t Coordinator::exchange(std::string_view name, const char* payload, size_t size, Sink sink) {
  Header header;
  stepwire_error text;
  if (const Status status = stepwire_decode_payload(payload, size, &header, &text))
    throw Error(status, {text.message});
  Table& table = find_or_add(name);
  const std::lock_guard turn(table.turn);
  UnlockedSink unlocked{sink, std::unique_lock(table.mutex)};
  Steps& steps = table.steps;
  Buffer* copy = table.workspace.pool.take(size);
  if (!copy)
    throw Error(STEPWIRE_OUT_OF_MEMORY, {"not enough memory for a payload of ", size, " bytes"});
  // The copy has the header that was checked, even if another thread is changing the caller's
  // bytes.
  stepwire_encode_header(&header, copy->bytes());
  std::memcpy(copy->bytes() + kHeaderBytes, payload + kHeaderBytes, size - kHeaderBytes);

  const uint64_t changes_before = steps.changes();
  int64_t committed = -1;
  steps.sink = {UnlockedSink::apply, &unlocked};
  table.applier = pthread_self();
  Chunk chunk{copy};
  const Status status = stepwire::exchange(&steps, header, &chunk, &committed);
  table.applier = pthread_t{};
  table.workspace.pool.give(chunk.payload);
  announce(&table, changes_before);
  if (status) throw Error(status, {explain(steps, status, header)});
  return committed;
}

void Coordinator::fail(std::string_view name, uint64_t session, std::string_view cause) {
  Table& table = find_or_add(name);
  const std::lock_guard turn(table.turn), held(table.mutex);
  Steps& steps = table.steps;
  const uint64_t changes_before = steps.changes();
  if (session == steps.session.config.session
          ? steps.abort(session, std::string(cause))
          : steps.fail_in_advance(session, std::string(cause))) {
    throw std::bad_alloc();
  }
  announce(&table, changes_before);
}

void Coordinator::announce(Table* table, uint64_t changes_before) noexcept {
  if (table->steps.changes() == changes_before) return;
  // With no clock to go by, a table keeps the memory that its latest step needed until it closes.
  table->workspace.trim();
  if (!table->steps.session.is_live()) table->workspace.trim();
  table->changed.notify_all();
  const std::lock_guard lock(mutex_);
  if (event_) event_->set();
}

bool Coordinator::wait(std::string_view name, uint64_t session, int64_t step, int64_t deadline,
                       int64_t* committed, std::string* why) {
  Table* const table = find(name, deadline);
  if (!table) {
    if (why) *why = not_started(session);
    return false;
  }
  std::unique_lock held(table->mutex);
  const Steps& steps = table->steps;
  while (true) {
    const bool is_current = session == steps.session.config.session;
    const PastSession* const past = is_current ? nullptr : steps.history.find(session);
    *committed = is_current ? steps.session.committed : past ? past->committed : -1;
    if (*committed >= step) return true;
    if (past || (is_current && !steps.session.is_live())) {
      const Status status =
          past && !past->failed ? STEPWIRE_SESSION_ENDED : STEPWIRE_SESSION_FAILED;
      Header asked = STEPWIRE_HEADER_DEFAULTS;
      asked.session = session;
      throw Error(status, {explain(steps, status, asked)});
    }
    const int64_t left = deadline - now_ns();
    if (left <= 0) break;
    table->changed.wait_for(held, std::chrono::nanoseconds(left));
  }
  if (why) *why = describe_awaited(steps, session);
  return false;
}

int Coordinator::fd() {
  const std::lock_guard lock(mutex_);
  if (!event_) event_ = std::make_unique<Event>();
  return event_->fd();
}

}  // namespace stepwire
