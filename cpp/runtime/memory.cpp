#include "runtime/memory.hpp"

#include <sys/mman.h>
#ifdef FASTOT_FENCES
#include <sanitizer/asan_interface.h>
#endif

#include <cstdlib>
#include <new>

namespace fastot {

Memory::Memory() : data_(nullptr), capacity_(0) {}

Memory::~Memory() { std::free(data_); }

void Memory::release() {
  std::free(data_);
  data_ = nullptr;
  capacity_ = 0;
}

char* Memory::reserve(Index bytes) {
#ifdef FASTOT_FENCES
  ASAN_UNPOISON_MEMORY_REGION(data_, capacity_);
#endif
  if (bytes <= capacity_) return data_;
  constexpr Index kHugePage = 2 << 20;
  const bool large = bytes >= 2 * kHugePage;
  release();
  void* block = nullptr;
  if (posix_memalign(&block, large ? kHugePage : 128, bytes) != 0) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  // Faulting in a cost matrix by small pages takes longer than computing it.
  if (large) madvise(block, bytes, MADV_HUGEPAGE);
#endif
  data_ = static_cast<char*>(block);
  capacity_ = bytes;
  return data_;
}

}  // namespace fastot
