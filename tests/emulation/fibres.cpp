// Runs a launch with one fibre per thread.
//
// A thread runs until it has to wait, and a warp until all of its threads have to. That is the most
// that a GPU may let them drift apart, so a missing barrier shows in one of the two orders:
// FASTOT_EMULATION=reverse takes the threads and the blocks from the last to the first.
#include <cuda_runtime.h>
#include <ucontext.h>

#include <cstdio>
#include <deque>
#include <memory>
#include <mutex>
#include <vector>

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulation {
namespace {

struct Barrier {
  unsigned arrived = 0, round = 0;
};

struct Warp {
  Barrier barrier;
  unsigned long long bits[2][32];
};

struct Block {
  unsigned number;
  Barrier barrier;
  std::vector<Warp> warps;
  std::vector<char> shared;
};

struct Fibre {
  void* resume[5];
  std::unique_ptr<char[]> stack;
  Block* block;
  unsigned thread, round;
  const Barrier* awaited;
  bool done, asleep;
};

constexpr std::size_t kStackBytes = 128 << 10;

std::deque<Fibre> fibres;
Fibre* current;
void* scheduler[5];
const std::function<void()>* body;

// These builtins save no signal mask, so a switch makes no system call.
__attribute__((noipa, no_sanitize("address"))) void jump(void** to) { __builtin_longjmp(to, 1); }

__attribute__((noipa, no_sanitize("address"))) void switch_to(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

void yield() { switch_to(current->resume, scheduler); }

void serve() {
  while (true) {
    yield();
    (*body)();
    current->done = true;
  }
}

__attribute__((noipa, no_sanitize("address"))) void add_fibre() {
  current = &fibres.emplace_back();
  current->stack.reset(new char[kStackBytes]);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {current->stack.get(), 0, kStackBytes};
  makecontext(&context, serve, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

void arrive(Barrier& barrier, unsigned size) {
  current->awaited = &barrier;
  current->round = barrier.round;
  if (++barrier.arrived == size) barrier = {0, barrier.round + 1};
  yield();
}

// Returns whether any thread of the warp could run.
bool run_warp(std::size_t first, bool reverse) {
  bool ever = false;
  for (bool moved = true; moved; ever |= moved) {
    moved = false;
    for (unsigned lane = 0; lane < 32; ++lane) {
      current = &fibres[first + (reverse ? 31 - lane : lane)];
      if (current->done || current->asleep ||
          (current->awaited && current->awaited->round == current->round))
        continue;
      current->awaited = nullptr;
      threadIdx.x = current->thread;
      blockIdx.x = current->block->number;
      switch_to(scheduler, current->resume);
      moved = true;
    }
  }
  return ever;
}

void run_blocks(unsigned first, unsigned count, std::size_t shared_bytes, bool reverse) {
  const std::size_t threads = count * blockDim.x;
  while (fibres.size() < threads) add_fibre();
  std::vector<Block> blocks;
  for (unsigned k = 0; k < count; ++k) {
    blocks.push_back({first + k,
                      {},
                      std::vector<Warp>(blockDim.x / 32),
                      std::vector<char>(shared_bytes, '\xff')});
  }
  for (std::size_t k = 0; k < threads; ++k) {
    Fibre& fibre = fibres[k];
    fibre.block = &blocks[k / blockDim.x];
    fibre.thread = k % blockDim.x;
    fibre.awaited = nullptr;
    fibre.done = fibre.asleep = false;
  }
  for (bool moved = true; moved;) {
    moved = false;
    for (std::size_t k = 0; k < threads; k += 32)
      moved |= run_warp(reverse ? threads - 32 - k : k, reverse);
    for (std::size_t k = 0; k < threads; ++k) fibres[k].asleep = false;
  }
  for (std::size_t k = 0; k < threads; ++k) {
    if (fibres[k].done) continue;
    std::fprintf(stderr, "thread %u waits at a barrier that others never reach\n",
                 fibres[k].thread);
    std::abort();
  }
}

}  // namespace

bool has_option(const char* word) {
  const char* options = std::getenv("FASTOT_EMULATION");
  return options && std::strstr(options, word);
}

void run(unsigned blocks, unsigned threads, std::size_t shared_bytes, bool together,
         const std::function<void()>& kernel) {
  static std::mutex device;
  const std::lock_guard<std::mutex> guard(device);
  const bool reverse = has_option("reverse");
  gridDim.x = blocks;
  blockDim.x = threads;
  body = &kernel;
  if (together) return run_blocks(0, blocks, shared_bytes, reverse);
  for (unsigned k = 0; k < blocks; ++k)
    run_blocks(reverse ? blocks - 1 - k : k, 1, shared_bytes, reverse);
}

char* shared_memory() { return current->block->shared.data(); }

void wait_for_block() { arrive(current->block->barrier, blockDim.x); }

void sleep() {
  current->asleep = true;
  yield();
}

const unsigned long long* exchange(unsigned long long bits) {
  Warp& warp = current->block->warps[current->thread / 32];
  unsigned long long* slots = warp.bits[warp.barrier.round % 2];
  slots[current->thread % 32] = bits;
  arrive(warp.barrier, 32);
  return slots;
}

}  // namespace emulation
