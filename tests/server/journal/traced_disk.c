// Preloaded into a server, to trace its writes and syncs to the file `trace` in the folder DISK.
// A line has the event, the file's inode, the range of bytes and the thread.
// While that folder has a file `fail`, the next sync of a log removes it and fails.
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

static void trace(const char* event, int fd, long start, long size) {
  char path[PATH_MAX];
  struct stat file;
  fstat(fd, &file);
  snprintf(path, sizeof path, "%s/trace", getenv("DISK"));
  const int out = open(path, O_WRONLY | O_APPEND | O_CREAT, 0600);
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
  const ssize_t written = syscall(SYS_pwrite64, fd, bytes, size, start);
  if (written > 0) trace("write", fd, start, written);
  return written;
}

ssize_t pwrite(int fd, const void* bytes, size_t size, off_t start) {
  return pwrite64(fd, bytes, size, start);
}

int sync_file_range(int fd, off64_t start, off64_t size, unsigned flags) {
  trace("writeback", fd, start, size);
  return 0;
}

int fsync(int fd) {
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s/fail", getenv("DISK"));
  const int fails = is_log(fd) && unlink(path) == 0;
  trace(fails ? "failure" : "sync", fd, 0, 0);
  errno = EIO;
  return fails ? -1 : 0;
}

int fdatasync(int fd) { return fsync(fd); }
