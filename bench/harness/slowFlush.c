/* Loaded with LD_PRELOAD, it makes every flush of a process take DELAY_MICROS longer. */
#define _GNU_SOURCE
#include <sys/syscall.h>
#include <unistd.h>

int fsync(int fd) {
  usleep(DELAY_MICROS);
  return syscall(SYS_fsync, fd);
}

int fdatasync(int fd) {
  usleep(DELAY_MICROS);
  return syscall(SYS_fdatasync, fd);
}
