// A stand-in for NVIDIA's driver, which NVIDIA's own Python bindings load and call. A module is
// the path of a host library, and a launch runs its threads one at a time before it returns.
#include <dlfcn.h>
#include <ucontext.h>

#include <cstdint>
#include <map>
#include <string>
#include <vector>

struct Index {
  unsigned x;
};

extern "C" {
Index threadIdx, blockIdx;
// For tests to read and set.
std::int64_t launches, last_stream, context_depth, first_block;
}

namespace {

enum Status { kSuccess, kInvalidImage = 200, kInvalidContext, kNotFound = 500, kFailed = 719 };
using Thread = void (*)(void**);

// A thread that can stop at a barrier.
struct Fiber {
  ucontext_t context;
  std::vector<char> stack = std::vector<char>(1 << 17);
  bool finished;
};

std::vector<Fiber> fibers;
ucontext_t scheduler;
Thread kernel;
void** kernel_arguments;
bool in_fiber, stray_barrier;
char primary_context;

void run_fiber() {
  kernel(kernel_arguments);
  fibers[threadIdx.x].finished = true;
}

// Runs a thread to its next barrier, and returns whether it reached its end instead.
bool resume(unsigned thread, bool from_start) {
  Fiber& fiber = fibers[threadIdx.x = thread];
  if (from_start) {
    getcontext(&fiber.context);
    fiber.context.uc_stack = {fiber.stack.data(), 0, fiber.stack.size()};
    fiber.context.uc_link = &scheduler;
    makecontext(&fiber.context, run_fiber, 0);
    fiber.finished = false;
  }
  in_fiber = true;
  swapcontext(&scheduler, &fiber.context);
  in_fiber = false;
  return fiber.finished;
}

// False if the threads do not all meet at the same number of barriers.
bool run_block(unsigned threads) {
  for (bool from_start = true;; from_start = false) {
    const bool finished = resume(0, from_start);
    stray_barrier = false;
    for (unsigned thread = 1; thread < threads; ++thread) {
      if (finished && from_start) {  // no barriers, so no need of slow fibers
        threadIdx.x = thread;
        kernel(kernel_arguments);
      } else if (resume(thread, from_start) != finished) {
        return false;
      }
    }
    if (finished) return !stray_barrier;
  }
}

Status launch(Thread thread, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads,
              unsigned block_y, unsigned block_z, unsigned, void* stream, void** arguments,
              void** extra) {
  if (context_depth == 0) return kInvalidContext;
  if (blocks == 0 || threads > 1024 || grid_y * grid_z * block_y * block_z != 1 || extra) {
    return kFailed;
  }
  ++launches;
  last_stream = reinterpret_cast<std::int64_t>(stream);
  kernel = thread;
  kernel_arguments = arguments;
  fibers.resize(threads);
  // Backwards, since a GPU promises no order.
  for (blockIdx.x = blocks; blockIdx.x-- > first_block;) {
    if (!run_block(threads)) return kFailed;
  }
  return kSuccess;
}

Status load_module(void** module, const char* path) {
  if (context_depth == 0) return kInvalidContext;
  return (*module = dlopen(path, RTLD_NOW)) ? kSuccess : kInvalidImage;
}

Status find_kernel(void** found, void* module, const char* name) {
  *found = dlsym(module, (std::string("thread_of_") + name).c_str());
  return *found ? kSuccess : kNotFound;
}

Status init(unsigned) { return kSuccess; }

Status get_device(int* device, int index) {
  *device = index;
  return kSuccess;
}

Status retain_context(void** context, int) {
  *context = &primary_context;
  return kSuccess;
}

Status push_context(void* context) {
  if (context != &primary_context) return kInvalidContext;
  ++context_depth;
  return kSuccess;
}

Status pop_context(void**) {
  --context_depth;
  return kSuccess;
}

}  // namespace

extern "C" void __syncthreads() {
  if (in_fiber) {
    swapcontext(&fibers[threadIdx.x].context, &scheduler);
  } else {
    stray_barrier = true;
  }
}

extern "C" int cuGetProcAddress_v2(const char* name, void** found, int, std::uint64_t, int*) {
  static const std::map<std::string, void*> kCalls = {
      {"cuInit", reinterpret_cast<void*>(init)},
      {"cuDeviceGet", reinterpret_cast<void*>(get_device)},
      {"cuDevicePrimaryCtxRetain", reinterpret_cast<void*>(retain_context)},
      {"cuCtxPushCurrent", reinterpret_cast<void*>(push_context)},
      {"cuCtxPopCurrent", reinterpret_cast<void*>(pop_context)},
      {"cuModuleLoadData", reinterpret_cast<void*>(load_module)},
      {"cuModuleGetFunction", reinterpret_cast<void*>(find_kernel)},
      {"cuLaunchKernel", reinterpret_cast<void*>(launch)},
  };
  const auto call = kCalls.find(name);
  *found = call == kCalls.end() ? nullptr : call->second;
  return kSuccess;
}
