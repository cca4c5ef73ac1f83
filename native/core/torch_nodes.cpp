#include "torch_nodes.h"

#include <vector>

#include "python.h"

namespace snugfit {
namespace {

using Deallocator = void (*)(void*);

constexpr int kDeallocSlot = 52;               // Py_tp_dealloc
constexpr int kDeallocWord = 6;                // where `tp_dealloc` lies in a type object
constexpr unsigned long kCollected = 1 << 14;  // Py_TPFLAGS_HAVE_GC
constexpr int kMaxDepth = 50;

Deallocator torch_deallocator = nullptr;  // all built-in node types share it

// Both are trivial, since nodes also die after a thread's destructors have run.
thread_local int node_depth = 0;
thread_local std::vector<void*>* deferred_nodes = nullptr;

void deallocate_node(void* node) {
  if (node_depth >= kMaxDepth) {
    python::untrack(node);  // the collector must not find a dead object
    deferred_nodes->push_back(node);
    return;
  }
  std::vector<void*> deferred;
  if (node_depth++ == 0) deferred_nodes = &deferred;
  torch_deallocator(node);
  while (!deferred.empty()) {
    node = deferred.back();
    deferred.pop_back();
    torch_deallocator(node);
  }
  --node_depth;
}

}  // namespace

bool free_nodes_iteratively(void* type) {
  Deallocator& slot = static_cast<Deallocator*>(type)[kDeallocWord];
  if (reinterpret_cast<void*>(slot) != python::type_slot(type, kDeallocSlot)) return false;
  if (slot == deallocate_node) return true;
  if (!(python::type_flags(type) & kCollected)) return false;
  if (!torch_deallocator) torch_deallocator = slot;
  if (slot != torch_deallocator) return false;
  slot = deallocate_node;
  return true;
}

}  // namespace snugfit
