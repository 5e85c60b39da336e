#include "runtime/memory.hpp"

#include <sys/mman.h>
#ifdef FASTOT_FENCES
#include <sanitizer/asan_interface.h>
#endif

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <new>

namespace fastot {
namespace {

constexpr Index kHugePage = 2 << 20;

// Faulting in fresh pages can be half of a call, so a block of each of these sizes outlives it.
constexpr int kLeastSparePower = 17, kMostSparePower = 25;
std::atomic<char*> spares[kMostSparePower + 1];

int power_for(Index bytes) { return 64 - __builtin_clzll((bytes - 1) | 1); }

bool may_be_spare(Index bytes) {
  return power_for(bytes) >= kLeastSparePower && power_for(bytes) <= kMostSparePower;
}

char* allocate(Index bytes) {
  const bool large = bytes >= kHugePage;
  void* block = nullptr;
  if (posix_memalign(&block, large ? kHugePage : 128, bytes) != 0) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  // Faulting in a cost matrix by small pages takes longer than computing it.
  if (large) madvise(block, bytes, MADV_HUGEPAGE);
#endif
  return static_cast<char*>(block);
}

}  // namespace

Memory::Memory() : data_(nullptr), capacity_(0) {}

Memory::~Memory() { release(); }

void Memory::release() {
  std::free(data_ && may_be_spare(capacity_) ? spares[power_for(capacity_)].exchange(data_)
                                             : data_);
  data_ = nullptr;
  capacity_ = 0;
}

char* Memory::reserve(Index bytes) {
  if (bytes > capacity_) {
    release();
    const bool is_spare = may_be_spare(bytes);
    const Index size = is_spare ? Index{1} << power_for(bytes) : bytes;
    if (is_spare) data_ = spares[power_for(bytes)].exchange(nullptr);
    if (!data_) data_ = allocate(size);
    capacity_ = size;
#ifdef FASTOT_FENCES
    ASAN_UNPOISON_MEMORY_REGION(data_, capacity_);
    std::memset(data_, 0xff, capacity_);  // NaN, for whatever reads before it writes.
#endif
  }
#ifdef FASTOT_FENCES
  ASAN_UNPOISON_MEMORY_REGION(data_, bytes);
  ASAN_POISON_MEMORY_REGION(data_ + bytes, capacity_ - bytes);
#endif
  return data_;
}

}  // namespace fastot
