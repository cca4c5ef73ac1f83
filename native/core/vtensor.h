// What the core knows about each storage. The core's lock guards every field.
#pragma once

#include <list>
#include <memory>
#include <vector>

#include "pages.h"
#include "source_file.h"
#include "swap_file.h"

namespace snugfit {

struct Block;

// What serves a vTensor's address. All but the last read and write correctly by themselves.
enum class Place {
  Memory,   // private frames
  Swap,     // a shared mapping of its slot in the swap file
  File,     // a private mapping of bytes that do not change: a model's file, or a swap slot
  Sparse,   // anonymous memory, mostly untouched: it reads as zeros there, and takes no room
  Nowhere,  // nothing. Its block is dropped, and every access faults
};

// Accesses that fault until Python resolves them.
enum class Protection {
  None,
  ReadOnly,  // a recomputation may need these very bytes
  NoAccess,  // the block is dropped, and must be recomputed first
};

// A vTensor in Memory moves out, any other moves in.
enum class Move { None, Queued, Running };

// Whether a hold keeps writers out. It opens early when a writer has left the saver a copy.
enum class Guard { Closed, Copying, Open };

// A page-aligned range of a storage, at most a frame long. Its address never changes.
struct VTensor {
  Block* block;
  Range range;
  Place place;
  bool reusable;  // its frame is one mapping that only this process has, fit for the pool

  bool clean = false;        // in Memory, equal to its slot or source, and write-protected
  bool in_source = false;    // as far as is known, its block's source file has these bytes
  bool unbacked = false;     // it is Sparse, and has had no contents yet
  bool maps_swap = false;    // its mapping is a private one of a swap file, of any run
  bool inherited = false;    // a fork may have its very frame
  bool pinned = false;       // the running operator uses it
  bool wanted_back = false;  // `merge` came while it was still on its way out
  int64_t slot = kNoSlot;
  int64_t mapped_slot = kNoSlot;  // under that mapping, if the file is this run's
  Move move = Move::None;
  char* incoming = nullptr;                // the frame that a move in will fill
  std::list<VTensor*>::iterator queued{};  // valid while the move is Queued

  int holds = 0;    // background saves that have yet to read it
  int readers = 0;  // those that are reading it now
  Guard guard = Guard::Closed;
  char* copy = nullptr;  // as it was when the holds began, if the guard is Open

  bool guarded() const { return holds && guard != Guard::Open; }
  bool closed() const;  // to writers, wherever it is
};

// Who owns a block's addresses.
enum class Origin : int {
  Pool,     // the core
  Heap,     // torch's own allocator; the contents die with the storage
  Foreign,  // another library, which may go on using the contents
  File,     // a private file mapping, which may outlive the storage
};

// One storage, cut into vTensors at frame boundaries, or a slab of several.
struct Block {
  int64_t id;
  Origin origin;
  void* data;  // the storage's own pointer, before `range` where that is not page-aligned
  Range range;
  std::vector<VTensor> parts;

  // While code outside torch holds the address, a system call may write there at any time. It
  // would fail on a protected page, so an exported block moves only as a last resort.
  int exports = 0;
  // Sockets that are at work on the block right now. It stays resident whatever happens.
  int wires = 0;
  // Its raw address has been asked for since an operator last used it, perhaps for a system call.
  bool exposed = false;
  Protection protection = Protection::None;
  std::shared_ptr<SourceFile> source{};  // the file that it is mapped from, if that can be read
  int64_t source_offset = 0;             // of `range`
  int64_t zero_bytes = 0;                // zeros that take no room
  int tenants = 0;                       // if it is a slab: the tensors that live in it
  size_t filled_bytes = 0;               // and where the next one goes
  int64_t changed_in_step = 0, steps_between_changes = 0;
  bool listed = false;
  std::list<Block*>::iterator in_recency{};  // valid while `listed`
};

inline bool VTensor::closed() const { return guarded() || block->protection != Protection::None; }

}  // namespace snugfit
