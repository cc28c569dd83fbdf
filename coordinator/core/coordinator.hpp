#pragma once

#include <pthread.h>

#include <atomic>
#include <condition_variable>
#include <map>
#include <mutex>

#include "coordinator/core/steps.hpp"
#include "os/polling.hpp"

namespace stepwire {

// The raw sessions of any number of tables, for a host that brings its own transport and storage.
// The class adds the locks and the waiting that Steps leaves out: any thread may call it, calls for
// one table take turns, and different tables do not wait for each other. Refusals are thrown.
class Coordinator {
 public:
  explicit Coordinator(size_t held_bytes_max) noexcept : held_bytes_max_(held_bytes_max) {}

  // Returns the last committed step.
  int64_t exchange(std::string_view table, const char* payload, size_t size, Sink sink);
  void fail(std::string_view table, uint64_t session, std::string_view cause);
  // Returns false, with what is awaited in `*why`, if the step is not committed by the deadline.
  bool wait(std::string_view table, uint64_t session, int64_t step, int64_t deadline,
            int64_t* committed, std::string* why);
  // The descriptor is set whenever a wait may have ended.
  int fd();

 private:
  struct Table {
    Table(std::string_view name, size_t held_bytes_max);

    Workspace workspace;
    Steps steps;
    std::mutex turn;   // A call that changes the table holds this throughout.
    std::mutex mutex;  // This lock guards `steps`. A sink runs without it, so that waits can end.
    std::condition_variable changed;
    // The thread that is inside exchange(), and so may be in a sink.
    std::atomic<pthread_t> applier{};
  };

  Table& find_or_add(std::string_view name);
  // Null if there is no such table by the deadline.
  Table* find(std::string_view name, int64_t deadline);
  void announce(Table* table, uint64_t changes_before) noexcept;

  const size_t held_bytes_max_;
  std::mutex mutex_;  // This lock guards the fields below.
  std::condition_variable table_added_;
  std::map<std::string, Table, std::less<>> tables_;
  std::unique_ptr<Event> event_;
};

}  // namespace stepwire
