#pragma once

namespace gradwire {

// Tells glibc to keep some freed memory, for the whole process. gRPC allocates and frees its read
// buffers for every chunk; by default each goes back to the kernel and is faulted in again.
void KeepFreedMemory();

// Has threads share this many heaps; call it before any is started. gRPC reads on whichever of its
// threads is free, and with a heap for each, every one of them keeps its own spare buffers.
void LimitHeaps(int heaps);

}  // namespace gradwire
