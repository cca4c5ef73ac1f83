#pragma once

namespace snugfit {

// For a fork with one thread, which is to run the program's code on made-up data. From now on it
// can read files and write to `kept_fd`, and can change nothing else outside its own memory.
// False if the kernel cannot see to that.
bool confine(int kept_fd);

}  // namespace snugfit
