// The sockets that the built-in transports share.
#pragma once

#include "os/descriptor.hpp"
#include "transports/stream/stream.hpp"

namespace stepwire {

// A stream over a connected socket.
class SocketStream : public Stream {
 public:
  explicit SocketStream(Descriptor connected) noexcept : socket_(std::move(connected)) {}

  int fd() const override { return socket_.get(); }
  ssize_t read(const iovec* buffers, int count) override;
  ssize_t write(const iovec* buffers, int count) override;
  int prepare_sleep(bool writing) override;
  void close() override;

 private:
  Descriptor socket_;
};

class SocketListener : public StreamListener {
 public:
  explicit SocketListener(Descriptor listening) noexcept : socket_(std::move(listening)) {}

  int fd() const override { return socket_.get(); }
  std::unique_ptr<Stream> accept() override;

 protected:
  // Makes the stream for a new connection. After an os_error() that connection is dropped.
  virtual std::unique_ptr<Stream> wrap(Descriptor accepted) = 0;

 private:
  Descriptor socket_;
};

// Returns a stream socket that does not block.
Descriptor new_socket(int family);
// Returns whether an errno says that the process is short of descriptors or memory.
bool is_shortage(int cause) noexcept;
// Returns the user who made the other end of a Unix socket.
uid_t unix_peer_user(int fd);

}  // namespace stepwire
