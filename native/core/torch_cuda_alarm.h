// Turns interception on when CUDA's caching allocator finds nothing in its cache.
//
// The key is per thread, and autograd sets its threads' keys anew for each node. So once the alarm
// has rung, the key is also turned on wherever torch sets them.
#pragma once

#include <cstdint>

namespace snugfit {

// `key` is the number of a dispatch key. False if this build of torch cannot be hooked.
bool hook_cuda_alarm(int64_t key);

enum class CudaAlarm : int64_t { Off, Armed, Rung };

void set_cuda_alarm(CudaAlarm state);
CudaAlarm cuda_alarm();

}  // namespace snugfit
