// Makes the core PyTorch's CPU allocator, with no torch header and no compiler at run time.
#pragma once

#include <cstdint>

#include "core.h"

namespace snugfit {

// libc10's default allocator calls `c10::alloc_cpu` and `c10::free_cpu` through its own global
// offset table. This points both entries at the core, for good. False if they are not there.
//
// The arguments are the Python exception classes that torch raises when the core has no room. Each
// is called with the failure's error and needed bytes, as text.
bool hook_torch_allocator(void* no_room, void* no_drive);

// Counts calls that have come through the hook, so that Python can check that torch uses it.
int64_t hooked_allocations();
int64_t hooked_frees();

// On the calling thread, with `no_room`. It stops an operator once it has checked its arguments.
void fail_next_allocation(bool fails);

}  // namespace snugfit
