// Drives the core from many threads at once, without torch, so that the sanitizers can watch it.
// Usage: stress SWAP_DIRECTORY PAGE_BYTES
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <random>
#include <thread>

#include "core/core.h"

using namespace snugfit;

namespace {

constexpr size_t kStrideBytes = 2048;
Core& core = Core::instance();
std::atomic<int64_t> refills{0}, zero_bytes{0};

void check(bool condition, const char* what) {
  if (condition) return;
  fprintf(stderr, "failed: %s\n", what);
  _exit(1);
}

// Every `kStrideBytes` it holds its offset plus a value that counts up. These accesses race with
// transfers on purpose. Page protection orders them, which the thread sanitizer cannot see.
struct Tensor {
  char* data;
  size_t bytes;
  uint64_t value = 0;

  [[gnu::no_sanitize_thread]] void fill() {
    ++value;
    for (size_t at = 0; at + 8 <= bytes; at += kStrideBytes) word(at) = value + at;
  }
  [[gnu::no_sanitize_thread]] void verify() {
    for (size_t at = 0; at + 8 <= bytes; at += kStrideBytes)
      check(word(at) == value + at, "contents");
  }
  volatile uint64_t& word(size_t at) { return *reinterpret_cast<uint64_t*>(data + at); }
};

Tensor make_tensor(std::mt19937& random, const char* directory) {
  const size_t bytes = 256 * 1024 + random() % (5 * MiB);
  Tensor tensor{nullptr, bytes};
  if (random() % 4) {
    tensor.data = static_cast<char*>(core.allocate(bytes));
    check(tensor.data, "allocation");
  } else {  // at an odd address, in anonymous memory or in a file
    const int fd = random() % 2 ? open(directory, O_TMPFILE | O_RDWR, 0600) : -1;
    check(fd < 0 || ftruncate(fd, static_cast<off_t>(bytes + 64)) == 0, "file");
    const int flags = MAP_PRIVATE | (fd < 0 ? MAP_ANONYMOUS : 0);
    tensor.data =
        static_cast<char*>(mmap(nullptr, bytes + 64, PROT_READ | PROT_WRITE, flags, fd, 0)) + 64;
    check(core.adopt(tensor.data, bytes, fd < 0 ? Origin::Heap : Origin::File), "adoption");
    if (fd >= 0) close(fd);
  }
  tensor.fill();
  return tensor;
}

void free_tensor(Tensor& tensor) {
  tensor.verify();
  if (!core.deallocate(tensor.data)) munmap(tensor.data - 64, tensor.bytes + 64);
}

// Another thread copies the tensor out, as it was, while this one moves and rewrites it.
void save_while_writing(Tensor& tensor, int64_t id, int64_t ticket) {
  const Range held = core.hold(ticket, {tensor.data, tensor.bytes});
  check(held.bytes, "hold");
  std::thread saver([before = tensor, held, ticket] {
    const size_t lead = static_cast<size_t>(held.begin - before.data);
    for (size_t at = round_up(lead, kStrideBytes); at + 8 <= lead + held.bytes;
         at += 64 * kStrideBytes) {
      uint64_t word;
      check(core.copy_out(reinterpret_cast<char*>(&word), {before.data + at, 8}, ticket) &&
                word == before.value + at,
            "saved");
    }
    core.release(ticket);
  });
  core.split(id, 0, 1);
  if (ticket % 2) core.merge(id, 0, 1);
  tensor.fill();
  saver.join();
}

// As the tape does: the bytes are dropped, and come back from a donor, wherever either may be.
void drop_and_refill(Tensor& tensor, int64_t id, double cut) {
  check(core.protect(id), "protect");
  core.split(id, 0, cut);
  if (core.drop(id)) {
    Core::allocate_unbacked(cut < 0.3);
    Tensor donor{static_cast<char*>(core.allocate(tensor.bytes)), tensor.bytes, tensor.value - 1};
    Core::allocate_unbacked(false);
    donor.fill();
    const int64_t donor_id = core.export_block(donor.data, 1);
    core.end_export(donor_id);
    core.split(donor_id, cut, 1);
    core.restore(id, donor.data);
    core.deallocate(donor.data);
    ++refills;
  }
  tensor.verify();
  if (cut < 0.5) core.unprotect(id);
  if (cut >= 0.5) tensor.fill();  // which waits for the fault_server
}

[[gnu::no_sanitize_thread]] void fill_sparsely(volatile char* data, size_t bytes, size_t at) {
  for (size_t i = 0; i < bytes; i += 8) *reinterpret_cast<volatile uint64_t*>(data + i) = 0;
  data[at] = 7;
}

void squeeze_and_read(std::mt19937& random) {
  const size_t bytes = 3 * MiB, at = random() % (bytes - 8);
  char* data = static_cast<char*>(core.allocate(bytes));
  fill_sparsely(data, bytes, at);
  zero_bytes += core.release_zero_pages({data, bytes});
  char around[8];
  core.read_through(around, {data + at, sizeof around});
  check(around[0] == 7 && around[7] == 0, "sparse contents");
  core.deallocate(data);
}

// As a socket does: by system calls, which fail where an ordinary write would wait.
void receive_into(Tensor& tensor, int64_t id) {
  core.split(id, 0, 1);
  check(core.wire(tensor.data, tensor.bytes) == id, "wire");
  tensor.verify();
  const int zeros = open("/dev/zero", O_RDONLY);
  for (int round = 0; round < 2; ++round) {
    core.split(id, 0, 1);
    check(read(zeros, tensor.data, tensor.bytes) == static_cast<ssize_t>(tensor.bytes), "receive");
  }
  close(zeros);
  tensor.fill();
  core.unwire(id);
}

void work(unsigned seed, const char* directory, std::vector<Tensor>* tensors) {
  std::mt19937 random(seed);
  for (int i = 0; i < 12; ++i) tensors->push_back(make_tensor(random, directory));
  for (int round = 0; round < 240; ++round) {
    Tensor& tensor = (*tensors)[random() % tensors->size()];
    const int64_t id = core.export_block(tensor.data, tensor.bytes);
    const bool exported = random() % 8 == 0;
    if (!exported) core.end_export(id);
    const double cut = static_cast<double>(random() % 100) / 100;
    switch (random() % 9) {
      case 0:
        core.split(id, 0, 1);
        break;
      case 1:
        core.split(id, 0, cut);
        core.merge(id, 0, 1);
        break;
      case 2:
        core.merge(id, cut, 1);
        break;
      case 3:
        if (seed == 0) {  // operators belong to one thread
          const Operand operand{tensor.data, static_cast<int64_t>(tensor.bytes), random() % 2 == 0};
          int64_t block;
          Created created;
          core.begin_operator(&operand, 1, 0, &block);
          Tensor workspace = make_tensor(random, directory);
          free_tensor(workspace);
          check(block == id && core.end_operator(&created, 1, true).created == 0, "operator");
        }
        break;
      case 4:
        if (!exported) save_while_writing(tensor, id, 1 + seed * 1000 + round);
        break;
      case 5:
        if (!exported) drop_and_refill(tensor, id, cut);
        break;
      case 6:
        if (round % 4 == 0) squeeze_and_read(random);
        break;
      case 7:
        receive_into(tensor, id);
        break;
      default:
        free_tensor(tensor);
        tensor = make_tensor(random, directory);
    }
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 300));
    tensor.verify();
    if (random() % 2) tensor.fill();
    if (exported) core.end_export(id);
  }
}

}  // namespace

int main(int, char** arguments) {
  MemoryGauge gauge;
  gauge.open();
  // The sanitizers' own memory grows, so the limit is far off and the slack makes room short.
  const int64_t slack = 4096 * int64_t{MiB}, room = 64 * int64_t{MiB};
  const Settings settings{
      gauge.read().resident_bytes + room + slack, atol(arguments[2]), 65536, 10000, 0, 200, 0};
  check(core.start(settings, arguments[1]) == 0, "start");
  core.set_slack(slack, slack / 4);
  core.begin_step();
  core.begin_trace();

  std::thread fault_server([] {
    for (int64_t id = 0; (id = core.next_pending_fault(id));) core.unprotect(id);
  });
  std::vector<Tensor> tensors[3];
  std::vector<std::thread> threads;
  for (unsigned seed = 0; seed < 3; ++seed)
    threads.emplace_back(work, seed, arguments[1], &tensors[seed]);
  for (std::thread& thread : threads) thread.join();

  bool refused = false;
  try {
    core.allocate(size_t{1} << 40);
  } catch (const OutOfMemory& failure) {
    refused = failure.error == 0 && failure.needed_bytes > int64_t{1} << 40;
  }
  check(refused, "failure");
  check(core.end_trace().size() > 100, "records");
  check(core.counters().written_bytes > 0 && core.counters().read_bytes > 0, "swapping");
  check(refills > 0 && zero_bytes > 0, "dropping and squeezing");
  core.stop();
  fault_server.join();
  for (auto& own : tensors) {
    for (Tensor& tensor : own) free_tensor(tensor);
  }
  check(core.counters().live_bytes == 0, "accounts");
  puts("passed");
}
