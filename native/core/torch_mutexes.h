// Stands between torch and its mutexes, for two things that recomputing needs.
//
// No deadlock. A thread can fault on a protected tensor while it holds a mutex, such as a
// generator's. The fault server needs the GIL to let it go on, and torch's bindings wait for that
// mutex with the GIL. So a thread that waits for a mutex gives the GIL up after a few milliseconds.
//
// Repeatable draws. Recomputing needs the state that a generator had when an operator drew from it.
// Reading the state and drawing are two locks of its mutex, and a reservation keeps other threads
// from coming between them.
#pragma once

#include <cstdint>

namespace snugfit {

// Redirects `pthread_mutex_lock` in torch's libraries, for good. False if that cannot be done.
bool hook_torch_mutexes();

// Other threads wait for this `c10::GeneratorImpl`, for at most so long. There are two slots, so
// that the CPU's backend and the GPU's each have their own.
void reserve_generator(int64_t slot, char* generator, double patience_seconds);

// How often the calling thread has locked it since. -1 if another thread has locked it between the
// first and the last of those, or at any time after the only one.
int64_t release_generator(int64_t slot);

}  // namespace snugfit
