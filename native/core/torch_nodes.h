// Frees a deep autograd graph without overflowing the stack.
//
// torch frees a graph in a loop, except for nodes that have a Python object, which it frees by
// recursion. The recorder gives every node one, by looking at what it has saved.
#pragma once

namespace snugfit {

// From now on, objects of this node type that die deep in a recursion wait until it has unwound.
// Call it with the GIL held. False if the type is not laid out as expected.
bool free_nodes_iteratively(void* type);

}  // namespace snugfit
