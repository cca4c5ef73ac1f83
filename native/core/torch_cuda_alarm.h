// Turns interception on when CUDA's caching allocator finds nothing in its cache.
//
// The kernel that misses must end first, or the gate would see its inner operators, and move its
// operands from under it. So the key is turned on when the main thread is back in Python.
//
// The key is per thread. Autograd sets its threads' keys anew for each node, and `inference_mode`
// puts back those that it found. So unless the alarm is armed or off, the key is also turned on
// wherever torch sets them.
#pragma once

#include <cstdint>

namespace snugfit {

// `key` is the number of a dispatch key. False if this build of torch cannot be hooked.
bool hook_cuda_alarm(int64_t key);

enum class CudaAlarm : int64_t { Off, Armed, Rung };

void set_cuda_alarm(CudaAlarm state);
CudaAlarm cuda_alarm();

}  // namespace snugfit
