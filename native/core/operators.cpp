// Steps and operators: operands are made resident and pinned, and lifetimes are recorded.
#include <algorithm>

#include "core.h"
#include "faults.h"

namespace snugfit {

int64_t Core::begin_step() {
  Lock lock(mutex_);
  step_ = {};
  step_.open = true;
  counters_.peak_live_bytes = counters_.live_bytes;
  if (error_reported_) drive_error_ = 0;  // the drive gets another chance
  error_reported_ = false;
  return newest_id_;
}

// Every block that existed during the step.
std::vector<BlockRecord> Core::end_step() {
  Lock lock(mutex_);
  unpin_all();
  std::vector<BlockRecord> records = std::move(step_.freed);
  if (step_.open) {
    for (const auto& [id, block] : by_id_) {
      records.push_back({id, static_cast<int64_t>(block->range.bytes), -1});
    }
  }
  step_ = {};
  // Whatever the step read through a mapping of the swap file must not stay in the page cache.
  if (running_ && counters_.evicted_bytes) drop_mapped_pages();
  if (std::exchange(swap_is_cached_, false)) uncache_swap(lock);
  return records;
}

// Stores each operand's block in `ids`, or 0 where the core does not manage it.
void Core::begin_operator(const Operand* operands, size_t count, int64_t headroom_bytes,
                          int64_t* ids) {
  Lock lock(mutex_);
  unpin_all();  // in case an interrupt skipped the last `end_operator`
  std::fill(ids, ids + count, 0);
  // Operators follow each other closely, and would never leave a loader thread its turn.
  progress_.wait(lock, [this] { return outside_allocations_ == 0; });
  if (!running_) return;
  claim_faults();

  std::vector<VTensor*> absent, written;
  operator_.operand_bytes = 0;
  for (size_t i = 0; i < count; ++i) {
    const Operand& operand = operands[i];
    Block* block = find(operand.begin, static_cast<size_t>(operand.bytes));
    if (!block) continue;
    ids[i] = block->id;
    operator_.pinned.push_back(block->id);
    touch(*block);
    block->exposed = false;
    for (VTensor& part : block->parts) {
      if (part.range.end() <= operand.begin || part.range.begin >= operand.begin + operand.bytes) {
        continue;
      }
      if (operand.written) written.push_back(&part);
      if (!part.pinned && (part.place != Place::Memory || part.move != Move::None)) {
        absent.push_back(&part);
      }
      if (!part.pinned) operator_.operand_bytes += static_cast<int64_t>(part.range.bytes);
      part.pinned = true;
    }
  }

  operator_.open = true;
  operator_.thread = pthread_self();
  operator_.operands = operator_.pinned.size();
  operator_.first_id = newest_id_ + 1;
  operator_.allocated_bytes = operator_.peak_allocated_bytes = 0;
  operator_.fixed_at_start = operator_.peak_fixed_bytes = fixed_bytes(gauge_.read());
  operator_.headroom_bytes = headroom_bytes;
  operator_.stalled_before = counters_.stall_seconds;
  const auto done_fetching = [this] {
    operator_.fetching = false;
    progress_.notify_all();
  };
  operator_.fetching = true;
  try {
    if (!absent.empty()) fetch_now(lock, absent);
    if (headroom_bytes) make_room(lock, 0);
  } catch (const Refusal& refusal) {
    // Once the failure is known, tensors must stay readable: their mappings serve them.
    if (!refusal.repeated) {
      done_fetching();
      unpin_all();
      throw;
    }
  }
  done_fetching();
  for (VTensor* part : written) mark_dirty(*part);
}

Outcome Core::end_operator(int64_t* created_ids, size_t capacity) {
  Lock lock(mutex_);
  if (!operator_.open) return {};
  const size_t created = std::min(operator_.pinned.size() - operator_.operands, capacity);
  std::copy_n(operator_.pinned.data() + operator_.operands, created, created_ids);
  int64_t hidden_bytes = operator_.peak_fixed_bytes - operator_.fixed_at_start;
  if (hidden_bytes > 0) {  // what stayed is no workspace
    hidden_bytes = std::min(hidden_bytes, operator_.peak_fixed_bytes - fixed_bytes(gauge_.read()));
  }
  const Outcome outcome{operator_.peak_allocated_bytes - operator_.allocated_bytes,
                        std::max<int64_t>(hidden_bytes, 0), static_cast<int64_t>(created),
                        counters_.stall_seconds - operator_.stalled_before};
  counters_.largest_operator_bytes =
      std::max(counters_.largest_operator_bytes,
               operator_.operand_bytes + operator_.peak_allocated_bytes + outcome.hidden_bytes);
  ++step_.layers;
  unpin_all();
  return outcome;
}

void Core::unpin_all() {
  for (int64_t id : operator_.pinned) {
    if (Block* block = find(id)) {
      for (VTensor& part : block->parts) part.pinned = false;
    }
  }
  operator_.pinned.clear();
  operator_.open = false;
  if (operator_.headroom_bytes && !reads_.empty()) work_.notify_one();
  operator_.headroom_bytes = 0;
}

}  // namespace snugfit
