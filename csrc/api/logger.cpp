#include "api/logger.hpp"

#include <mutex>

namespace stepwire {
namespace {

struct Logger {
  stepwire_logger* write;
  void* context;
};

std::mutex logger_mutex;
Logger logger;

}  // namespace

void log_message(int level, Pieces message) {
  std::unique_lock lock(logger_mutex);
  const Logger current = logger;
  lock.unlock();
  if (current.write) current.write(current.context, level, concat(message).c_str());
}

}  // namespace stepwire

void stepwire_set_logger(stepwire_logger* logger, void* context) {
  const std::lock_guard lock(stepwire::logger_mutex);
  stepwire::logger = {logger, context};
}
