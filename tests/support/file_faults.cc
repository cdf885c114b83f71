// Preloaded into a process, this upsets the step of publishing a cache entry that $FILE_FAULT
// names: "kill-fsync", "stop-rename" and so on, or "hide-rename" for a disk that shows no new file.

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <string>

namespace {

bool fault_is(const std::string& name) {
  const char* fault = std::getenv("FILE_FAULT");
  return fault != nullptr && name == fault;
}

void reach(const std::string& step) {
  if (fault_is("kill-" + step)) raise(SIGKILL);
  if (fault_is("stop-" + step)) raise(SIGSTOP);
}

}  // namespace

// NOLINTBEGIN(readability-*-declaration*)
extern "C" [[gnu::visibility("default")]] ssize_t write(int file, const void* bytes, size_t count) {
  if (count > 1000 && file > STDERR_FILENO) reach("write");
  return syscall(SYS_write, file, bytes, count);
}

extern "C" [[gnu::visibility("default")]] int fsync(int file) {
  reach("fsync");
  return static_cast<int>(syscall(SYS_fsync, file));
}

extern "C" [[gnu::visibility("default")]] int rename(const char* from, const char* to) noexcept {
  reach("rename");
  if (fault_is("hide-rename")) return unlink(from);
  return static_cast<int>(syscall(SYS_renameat2, AT_FDCWD, from, AT_FDCWD, to, 0));
}
// NOLINTEND(readability-*-declaration*)
