// The SIGSEGV handler that makes an access wait while its vTensor moves.
#pragma once

namespace snugfit {

// Puts the handler in front of whichever is installed, if it is not there already. Others, such as
// Python's `faulthandler`, may be installed at any time. Call it with the core's lock held.
void claim_faults();

}  // namespace snugfit
