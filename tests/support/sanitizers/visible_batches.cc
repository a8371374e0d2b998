// gRPC hands a batch of operations to another thread with no lock that ThreadSanitizer could see.
// This stands in front of the batches of its callback API, and says that each one's start precedes
// its end.
#include <dlfcn.h>
#include <sanitizer/tsan_interface.h>

#include "grpc/grpc.h"

// The linker defines these: the program's code lies between them.
extern "C" const char __executable_start, etext;  // NOLINT(bugprone-reserved-identifier)

namespace {

struct Proxy : grpc_completion_queue_functor {
  grpc_completion_queue_functor* original;

  [[clang::no_sanitize("thread")]] static void Run(grpc_completion_queue_functor* self, int ok) {
    auto* proxy = static_cast<Proxy*>(self);
    __tsan_acquire(proxy);
    grpc_completion_queue_functor* original = proxy->original;
    delete proxy;
    original->functor_run(original, ok);
  }
};

// A functor starts with the address of a function. The blocking API's tags start with that of a
// virtual table.
[[clang::no_sanitize("thread")]] bool IsFunctor(void* tag) {
  const char* first = *static_cast<const char**>(tag);
  return first >= &__executable_start && first < &etext;
}

}  // namespace

grpc_call_error grpc_call_start_batch(grpc_call* call, const grpc_op* ops, size_t nops, void* tag,
                                      void* reserved) {
  static const auto kOriginal =
      reinterpret_cast<decltype(&grpc_call_start_batch)>(dlsym(RTLD_NEXT, "grpc_call_start_batch"));
  if (!IsFunctor(tag)) return kOriginal(call, ops, nops, tag, reserved);
  auto* original = static_cast<grpc_completion_queue_functor*>(tag);
  tag = new Proxy{{Proxy::Run, original->inlineable}, original};
  __tsan_release(tag);
  return kOriginal(call, ops, nops, tag, reserved);
}
