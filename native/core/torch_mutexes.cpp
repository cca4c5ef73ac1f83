#include "torch_mutexes.h"

#include <pthread.h>
#include <time.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>

#include "library.h"
#include "python.h"

namespace snugfit {
namespace {

// A generator's mutex follows its virtual table and its reference count, in a larger object.
constexpr uintptr_t kGeneratorHeadBytes = 64;

constexpr long kNanosecondsWithGil = 10'000'000;
constexpr useconds_t kPollMicroseconds = 200;

struct Reservation {
  std::atomic<uintptr_t> generator{0};
  std::atomic<pthread_t> owner{};
  std::atomic<double> expires_at{0};
  // These change while the generator's mutex is held.
  std::atomic<int64_t> own_locks{0};
  std::atomic<bool> intruded{false}, interleaved{false};

  bool covers(const pthread_mutex_t* mutex) const {
    return reinterpret_cast<uintptr_t>(mutex) - generator < kGeneratorHeadBytes;
  }
  bool is_own() const { return pthread_equal(owner, pthread_self()); }
  bool excludes(const pthread_mutex_t* mutex) const {
    return covers(mutex) && !is_own() && now_seconds() < expires_at;
  }
  void note_lock() {
    if (is_own()) {
      ++own_locks;
      if (intruded) interleaved = true;
    } else if (own_locks) {
      intruded = true;
    }
  }
};

Reservation reservations[2];

// The GIL is never awaited with the mutex held, which could deadlock in its turn.
int lock_without_starving_python(pthread_mutex_t* mutex) {
  int error = pthread_mutex_trylock(mutex);
  if (error != EBUSY) return error;
  if (!python::holds_gil()) return pthread_mutex_lock(mutex);
  for (;;) {
    timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    const long nanoseconds = deadline.tv_nsec + kNanosecondsWithGil;
    deadline = {deadline.tv_sec + nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
    if ((error = pthread_mutex_timedlock(mutex, &deadline)) != ETIMEDOUT) return error;
    python::without_gil([&] {
      if (pthread_mutex_lock(mutex) == 0) pthread_mutex_unlock(mutex);
    });
  }
}

int lock_mutex(pthread_mutex_t* mutex) {
  const auto is_excluded = [&] {
    return reservations[0].excludes(mutex) || reservations[1].excludes(mutex);
  };
  for (;;) {
    if (const int error = lock_without_starving_python(mutex)) return error;
    if (!is_excluded()) break;
    pthread_mutex_unlock(mutex);
    python::without_gil([&] {
      while (is_excluded()) usleep(kPollMicroseconds);
    });
  }
  for (Reservation& reservation : reservations) {
    if (reservation.covers(mutex)) reservation.note_lock();
  }
  return 0;
}

}  // namespace

bool hook_torch_mutexes() {
  const auto hook = [](const Library& library) {
    return library.redirect(library.entries("pthread_mutex_lock"),
                            reinterpret_cast<void*>(lock_mutex));
  };
  const Library cuda("libtorch_cuda.so");
  return hook(Library("libtorch_python.so")) && hook(Library("libtorch_cpu.so")) &&
         (!cuda.is_loaded() || hook(cuda));
}

void reserve_generator(int64_t slot, char* generator, double patience_seconds) {
  Reservation& reservation = reservations[slot];
  reservation.generator = 0;
  reservation.owner = pthread_self();
  reservation.expires_at = now_seconds() + patience_seconds;
  reservation.own_locks = 0;
  reservation.intruded = reservation.interleaved = false;
  reservation.generator = reinterpret_cast<uintptr_t>(generator);
}

int64_t release_generator(int64_t slot) {
  Reservation& reservation = reservations[slot];
  reservation.generator = 0;
  const int64_t locks = reservation.own_locks;
  return reservation.interleaved || (reservation.intruded && locks == 1) ? -1 : locks;
}

}  // namespace snugfit
