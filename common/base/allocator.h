#pragma once

namespace gradwire {

// Tells glibc to keep some freed memory, for the whole process. gRPC allocates and frees its read
// buffers for every chunk; by default each goes back to the kernel and is faulted in again.
void KeepFreedMemory();

}  // namespace gradwire
