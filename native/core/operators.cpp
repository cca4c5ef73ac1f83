// Steps and operators: operands are made resident and pinned, and lifetimes are recorded.
#include <algorithm>

#include "core.h"
#include "faults.h"

namespace snugfit {

void Core::begin_step() {
  Lock lock(mutex_);
  ++steps_;
  counters_.peak_fixed_bytes = 0;
  counters_.peak_live_bytes = counters_.live_bytes;
  if (error_reported_) drive_error_ = 0;  // the drive gets another chance
  error_reported_ = false;
}

void Core::end_step() {
  Lock lock(mutex_);
  unpin_all();
  trace_ = {};
  // Whatever the step read through a mapping of the swap file must not stay in the page cache.
  if (running_ && counters_.evicted_bytes) drop_mapped_pages();
  if (std::exchange(swap_is_cached_, false)) uncache_swap(lock);
}

void Core::begin_trace() {
  Lock lock(mutex_);
  trace_ = {};
  trace_.open = true;
  trace_.first_id = newest_id_ + 1;
}

std::vector<BlockRecord> Core::end_trace() {
  Lock lock(mutex_);
  std::vector<BlockRecord> records = std::move(trace_.freed);
  if (trace_.open) {
    for (const auto& [id, block] : by_id_) records.push_back(record_of(*block, -1));
  }
  trace_ = {};
  return records;
}

// Whether it is new or rewritten every so many steps.
bool Core::is_changing(const Block& block) const {
  // A change is expected again for twice as long as the last one took to come.
  const int64_t patience = std::max<int64_t>(2 * block.steps_between_changes, 2);
  // Not every write passes `begin_operator`. State that has been rewritten is taken to go on
  // changing until it is seen to stay clean.
  const auto is_dirty = [](const VTensor& part) {
    return part.place == Place::Memory && !part.clean;
  };
  const bool is_state =
      block.steps_between_changes && std::any_of(block.parts.begin(), block.parts.end(), is_dirty);
  return block.changed_in_step >= first_step_ &&
         (is_state || steps_ - block.changed_in_step <= patience);
}

BlockRecord Core::record_of(const Block& block, int64_t last_index) const {
  // A mapped file is adopted at its first use, and was there before.
  const bool older = block.id < trace_.first_id || block.origin == Origin::File;
  const bool in_file = block.source && block.changed_in_step == 0;
  const int64_t bytes = static_cast<int64_t>(block.range.bytes) - block.zero_bytes;
  return {block.id, std::max<int64_t>(bytes, 1), last_index, older, in_file, is_changing(block)};
}

// Stores each operand's block in `ids`, or 0 where the core does not manage it. If an operand is
// protected against its use, it returns false, pins nothing, and stores only such blocks.
bool Core::begin_operator(const Operand* operands, size_t count, int64_t headroom_bytes,
                          int64_t* ids) {
  Lock lock(mutex_);
  unpin_all();  // in case an interrupt skipped the last `end_operator`
  std::fill(ids, ids + count, 0);
  // Operators follow each other closely, and would never leave a loader thread its turn.
  progress_.wait(lock, [this] { return outside_allocations_ == 0; });
  if (!running_) return true;
  claim_faults();

  bool is_blocked = false;
  for (size_t i = 0; i < count; ++i) {
    const Block* block = find(operands[i].begin, static_cast<size_t>(operands[i].bytes));
    if (!block || block->protection == Protection::None) continue;
    if (block->protection == Protection::ReadOnly && !operands[i].written) continue;
    ids[i] = block->id;
    is_blocked = true;
  }
  if (is_blocked) return false;

  std::vector<VTensor*> absent, written;
  operator_.operand_bytes = operator_.rebacked_bytes = 0;
  operator_.exported = false;
  for (size_t i = 0; i < count; ++i) {
    const Operand& operand = operands[i];
    Block* block = find(operand.begin, static_cast<size_t>(operand.bytes));
    if (!block) continue;
    ids[i] = block->id;
    operator_.pinned.push_back(block->id);
    touch(*block);
    block->exposed = false;
    operator_.exported |= block->exports > 0;
    if (operand.written && trace_.open && !block->steps_between_changes) {
      block->steps_between_changes = 1;  // such as an optimizer's state, in its first step
    }
    if (operand.written && block->changed_in_step != steps_) {
      block->steps_between_changes = steps_ - std::max(block->changed_in_step, first_step_ - 1);
      block->changed_in_step = steps_;
    }
    for (VTensor& part : block->parts) {
      if (part.range.end() <= operand.begin || part.range.begin >= operand.begin + operand.bytes) {
        continue;
      }
      // Zeros are read where they are. In a dry run they stand for data, and take its room.
      const bool in_place = !operand.written && (!settings_.forgetful || block->zero_bytes);
      if (part.place == Place::Sparse && in_place) continue;
      if (part.place == Place::Sparse && block->zero_bytes && !part.pinned) {
        operator_.rebacked_bytes += static_cast<int64_t>(part.range.bytes);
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
  operator_.allocated_bytes = operator_.peak_allocated_bytes = operator_.reserved_bytes = 0;
  operator_.measured = trace_.open || headroom_bytes;
  if (operator_.measured) {
    operator_.fixed_at_start = operator_.peak_fixed_bytes = fixed_bytes(gauge_.read());
    counters_.peak_fixed_bytes = std::max(counters_.peak_fixed_bytes, operator_.fixed_at_start);
  }
  drops_.futile = false;
  operator_.headroom_bytes = headroom_bytes;
  const auto done_fetching = [this] {
    operator_.fetching = false;
    progress_.notify_all();
  };
  operator_.fetching = true;
  try {
    if (!absent.empty()) fetch_now(lock, absent);
    if (headroom_bytes) make_room(lock, 0);
  } catch (const OutOfMemory& failure) {
    // Once the failure is known, tensors must stay readable: their mappings serve them.
    if (!failure.repeated) {
      done_fetching();
      unpin_all();
      throw;
    }
  }
  done_fetching();
  for (VTensor* part : written) mark_dirty(*part);
  return true;
}

// Recomputations and tiles are not counted among the trace's operators.
Outcome Core::end_operator(Created* created, size_t capacity, bool is_counted) {
  Lock lock(mutex_);
  trace_.operators += is_counted;
  if (!operator_.open) return {};
  int64_t count = 0;
  for (size_t i = operator_.operands; i < operator_.pinned.size() && capacity; ++i, --capacity) {
    if (Block* block = find(operator_.pinned[i]))
      created[count++] = {block->id, block->range.begin};
  }
  int64_t hidden_bytes =
      operator_.measured * (operator_.peak_fixed_bytes - operator_.fixed_at_start);
  if (hidden_bytes > 0) {  // what stayed is no workspace
    hidden_bytes = std::min(hidden_bytes, operator_.peak_fixed_bytes - fixed_bytes(gauge_.read()));
  }
  hidden_bytes -= operator_.reserved_bytes;  // it is known, and will be reserved again
  const int64_t workspace_bytes =
      operator_.peak_allocated_bytes - operator_.allocated_bytes + operator_.rebacked_bytes;
  const Outcome outcome{workspace_bytes + operator_.reserved_bytes,
                        std::max<int64_t>(hidden_bytes, 0), count, operator_.exported};
  counters_.largest_operator_bytes =
      std::max(counters_.largest_operator_bytes,
               operator_.operand_bytes + operator_.peak_allocated_bytes + outcome.hidden_bytes);
  unpin_all();
  return outcome;
}

bool Core::is_calling_from_operator() {
  Lock lock(mutex_);
  return is_in_operator();
}

// Makes room for memory that a driver is about to take. An operator keeps it until its end.
void Core::reserve(size_t bytes) {
  Lock lock(mutex_);
  if (!running_) return;
  require_fit(lock, bytes);
  make_room(lock, bytes);
  if (!is_in_operator()) return;
  if (!std::exchange(operator_.measured, true)) {
    operator_.fixed_at_start = operator_.peak_fixed_bytes = fixed_bytes(gauge_.read());
  }
  operator_.headroom_bytes += static_cast<int64_t>(bytes);
  operator_.reserved_bytes += static_cast<int64_t>(bytes);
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
