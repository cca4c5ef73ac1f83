// Makes the core PyTorch's CPU allocator, with no torch header and no compiler at run time.
#pragma once

#include <cstdint>

#include "core.h"

namespace snugfit {

// libc10's default allocator calls `c10::alloc_cpu` and `c10::free_cpu` through its own global
// offset table. This points both entries at the core, for good. False if they are not there.
//
// `error_type` is the Python exception class that torch raises when the core refuses. It is called
// with the refusal's error and needed bytes, as text.
bool hook_torch_allocator(void* error_type);

// Counts calls that have come through the hook, so that Python can check that torch uses it.
int64_t hooked_allocations();
int64_t hooked_frees();

// On the calling thread, so that Python can check that a refusal reaches it as `error_type`.
void refuse_next_allocation();

}  // namespace snugfit
