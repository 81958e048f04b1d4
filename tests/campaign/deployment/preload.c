// A library that the campaign loads into a node with LD_PRELOAD. It shifts that node's wall clock, and records
// the writes that a power failure could lose. host.rs controls it through the directory $CAMPAIGN_HOST.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <threads.h>
#include <time.h>
#include <unistd.h>

// The layout of the file `control`. `Field` in host.rs has the same order.
struct control {
  int64_t clock_offset_seconds;
  int64_t has_read_shifted_clock;
  int64_t is_recording;
  int64_t has_recorded_write;
};

static struct control inactive;
static volatile struct control *control = &inactive;
static const char *directory;

__attribute__((constructor)) static void map_control_file(void) {
  char path[PATH_MAX];
  directory = getenv("CAMPAIGN_HOST");
  snprintf(path, sizeof path, "%s/control", directory);
  int fd = open(path, O_RDWR | O_CLOEXEC);
  control = mmap(NULL, sizeof *control, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (control == MAP_FAILED) {
    perror(path);
    abort();
  }
  close(fd);
}

// Declares `next`, which points to the C library's function of this name.
#define NEXT(name)               \
  static __typeof__(name) *next; \
  if (!next) next = dlsym(RTLD_NEXT, #name)

// The wall clock. The monotonic clock is left alone, as it is when a real clock is set.

int clock_gettime(clockid_t clock, struct timespec *now) {
  NEXT(clock_gettime);
  int result = next(clock, now);
  int64_t offset = control->clock_offset_seconds;
  if (offset && (clock == CLOCK_REALTIME || clock == CLOCK_REALTIME_COARSE)) {
    now->tv_sec += offset;
    control->has_read_shifted_clock = 1;
  }
  return result;
}

int timespec_get(struct timespec *now, int base) {
  return base == TIME_UTC && clock_gettime(CLOCK_REALTIME, now) == 0 ? base : 0;
}

int gettimeofday(struct timeval *now, void *zone) {
  (void)zone;
  struct timespec precise;
  int result = clock_gettime(CLOCK_REALTIME, &precise);
  TIMESPEC_TO_TIMEVAL(now, &precise);
  return result;
}

// librdkafka computes its deadlines from the wall clock, and the kernel compares them with the real one.
static struct timespec unshifted(const struct timespec *deadline) {
  return (struct timespec){deadline->tv_sec - control->clock_offset_seconds, deadline->tv_nsec};
}

int cnd_timedwait(cnd_t *condition, mtx_t *mutex, const struct timespec *deadline) {
  NEXT(cnd_timedwait);
  struct timespec real = unshifted(deadline);
  return next(condition, mutex, &real);
}

int pthread_cond_timedwait(pthread_cond_t *condition, pthread_mutex_t *mutex, const struct timespec *deadline) {
  // The condition's clock cannot be queried, but the monotonic clock counts from the boot, and so is far behind.
  if (deadline->tv_sec < 1000000000) return pthread_cond_clockwait(condition, mutex, CLOCK_MONOTONIC, deadline);
  struct timespec real = unshifted(deadline);
  return pthread_cond_clockwait(condition, mutex, CLOCK_REALTIME, &real);
}

// Unsynced writes. Each LMDB file has a journal of the bytes that were overwritten since its last sync. An entry
// is an offset and a length, of 8 bytes each, followed by the old bytes.

// Returns whether writes to `fd` are being recorded. If so, it stores the journal's path in `journal`. The
// journal's name is the file's path within the data directory, with `%` for each slash.
static int find_journal(int fd, char journal[PATH_MAX]) {
  if (!control->is_recording) return 0;
  char link[32], path[PATH_MAX / 2] = {0};
  snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
  if (readlink(link, path, sizeof path - 1) < 0) return 0;
  char *name = strstr(path, "/scrollgate-data/");
  if (!name || strcmp(strrchr(name, '/'), "/data.mdb") != 0) return 0;
  name += strlen("/scrollgate-data/");
  for (char *slash; (slash = strchr(name, '/'));) *slash = '%';
  snprintf(journal, PATH_MAX, "%s/journals/%s", directory, name);
  return 1;
}

// An `offset` of -1 stands for the file's current position.
static void record_write(int fd, int64_t offset, const struct iovec *parts, int count) {
  char journal[PATH_MAX];
  if (!find_journal(fd, journal) || fcntl(fd, F_GETFL) & O_DSYNC) return;
  int64_t length = 0;
  for (int part = 0; part < count; part++) length += parts[part].iov_len;
  // Whatever lies beyond the end of the file counts as zeros.
  int64_t *entry = calloc(1, 16 + length);
  if (!entry) abort();
  entry[0] = offset < 0 ? lseek(fd, 0, SEEK_CUR) : offset;
  entry[1] = length;
  int out = open(journal, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
  if (pread(fd, entry + 2, length, entry[0]) < 0 || write(out, entry, 16 + length) != 16 + length) {
    perror(journal);
    abort();
  }
  close(out);
  free(entry);
  control->has_recorded_write = 1;
}

static void forget_writes(int fd) {
  char journal[PATH_MAX];
  if (!find_journal(fd, journal)) return;
  // A sync of a tmpfs takes no time, so without this delay the power would hardly ever fail during one.
  usleep(10000);
  unlink(journal);
}

ssize_t pwrite(int fd, const void *bytes, size_t length, off_t offset) {
  record_write(fd, offset, &(struct iovec){(void *)bytes, length}, 1);
  return syscall(SYS_pwrite64, fd, bytes, length, offset);
}

ssize_t pwritev(int fd, const struct iovec *parts, int count, off_t offset) {
  record_write(fd, offset, parts, count);
  return syscall(SYS_pwritev, fd, parts, count, offset, 0L);
}

ssize_t pwrite64(int, const void *, size_t, off64_t) __attribute__((alias("pwrite")));
ssize_t pwritev64(int, const struct iovec *, int, off64_t) __attribute__((alias("pwritev")));

ssize_t writev(int fd, const struct iovec *parts, int count) {
  record_write(fd, -1, parts, count);
  return syscall(SYS_writev, fd, parts, count);
}

int fsync(int fd) {
  forget_writes(fd);
  return syscall(SYS_fsync, fd);
}

int fdatasync(int fd) {
  forget_writes(fd);
  return syscall(SYS_fdatasync, fd);
}
