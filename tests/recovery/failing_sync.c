// Preloaded into a server: fdatasync fails once the file named by FAIL_ONCE_THERE_IS exists.
#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

int fdatasync(int fd) {
  if (access(getenv("FAIL_ONCE_THERE_IS"), F_OK)) return fsync(fd);
  errno = EIO;
  return -1;
}
