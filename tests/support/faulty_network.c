// Loaded with LD_PRELOAD, in front of the C library's resolver, socket() and accept4().
//
//   ps0            is 127.0.1.1, as a Debian machine's own name is
//   unanswered     never resolves
//   two-ports      is 127.0.0.1 twice: at the port `first_port`, and then at the one asked for
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <netdb.h>
#include <string.h>
#include <unistd.h>

// What tests set. accept4() fails with `accept_error` so many times.
int first_port, accept_error, accept_failures;
// While this is set there is no netlink, as in some sandboxes.
int no_netlink;

int getaddrinfo(const char* host, const char* port, const struct addrinfo* wanted,
                struct addrinfo** found) {
  __typeof__(getaddrinfo)* real = dlsym(RTLD_NEXT, "getaddrinfo");
  while (host && !strcmp(host, "unanswered")) pause();
  if (host && !strcmp(host, "ps0")) return real("127.0.1.1", port, wanted, found);
  if (!host || strcmp(host, "two-ports")) return real(host, port, wanted, found);
  if (real("127.0.0.1", port, wanted, found)) return EAI_FAIL;
  ((struct sockaddr_in*)(*found)->ai_addr)->sin_port = htons(first_port);
  return real("127.0.0.1", port, wanted, &(*found)->ai_next);
}

int socket(int family, int type, int protocol) {
  __typeof__(socket)* real = dlsym(RTLD_NEXT, "socket");
  if (family != AF_NETLINK || !no_netlink) return real(family, type, protocol);
  errno = EAFNOSUPPORT;
  return -1;
}

int accept4(int fd, __SOCKADDR_ARG address, socklen_t* size, int flags) {
  __typeof__(accept4)* real = dlsym(RTLD_NEXT, "accept4");
  if (accept_failures <= 0) return real(fd, address, size, flags);
  --accept_failures;
  errno = accept_error;
  return -1;
}
