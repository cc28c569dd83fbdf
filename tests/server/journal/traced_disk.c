// Preloaded into a server, to trace its writes and syncs to the file `trace` in the folder DISK.
// A line has the event, the file's inode, the range of bytes and the thread.
// While that folder has a file `fail`, the next sync of a log removes it and fails.
// While it has a file `indirect`, direct writes are refused, as some file systems do.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static const char* path_of(const char* name) {
  static _Thread_local char path[PATH_MAX];
  snprintf(path, sizeof path, "%s/%s", getenv("DISK"), name);
  return path;
}

static void trace(const char* event, int fd, long start, long size) {
  struct stat file;
  fstat(fd, &file);
  const int out = open(path_of("trace"), O_WRONLY | O_APPEND | O_CREAT, 0600);
  dprintf(out, "%s %lu %ld %ld %ld\n", event, (unsigned long)file.st_ino, start, size,
          syscall(SYS_gettid));
  close(out);
}

static int is_log(int fd) {
  char link[64], path[PATH_MAX] = "";
  snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
  return readlink(link, path, sizeof path - 1) > 0 && strstr(path, "log-0");
}

ssize_t pwrite64(int fd, const void* bytes, size_t size, off64_t start) {
  const int is_direct = fcntl(fd, F_GETFL) & O_DIRECT;
  if (is_direct && access(path_of("indirect"), F_OK) == 0) {
    trace("refusal", fd, start, size);
    errno = EINVAL;
    return -1;
  }
  const ssize_t written = syscall(SYS_pwrite64, fd, bytes, size, start);
  if (written > 0) trace(is_direct ? "direct" : "write", fd, start, written);
  return written;
}

ssize_t pwrite(int fd, const void* bytes, size_t size, off_t start) {
  return pwrite64(fd, bytes, size, start);
}

int fsync(int fd) {
  const int fails = is_log(fd) && unlink(path_of("fail")) == 0;
  trace(fails ? "failure" : "sync", fd, 0, 0);
  errno = EIO;
  return fails ? -1 : 0;
}

int fdatasync(int fd) { return fsync(fd); }
