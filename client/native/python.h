// What the extension needs from CPython: handles, the GIL, signals and errors.
//
// While the interpreter exits, CPython ends a daemon thread that asks for the GIL, by unwinding its
// stack. So no destructor here takes the GIL or touches a Python object.
#pragma once

#include <Python.h>
#include <unistd.h>

#include <memory>
#include <string>
#include <string_view>
#include <typeinfo>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace gradwire::native {

// Adds the exceptions `Failure` and `Ended` to the module. Returns false if that fails.
bool AddExceptions(PyObject* module);
// What a read fails with if the call has ended. Call::Finish then gives the cause.
absl::Status Ended();

// Runs `work` without the GIL. Returns false, with an exception set, if it returns an error or if
// Python code that it called has raised.
bool WithoutGil(absl::FunctionRef<absl::Status()> work);

// Runs Python's signal handlers, if this is the main thread and they have not run lately.
// Returns false once Python code has raised during the current WithoutGil, and true outside one.
bool CheckSignals();
// Calls the Python function `meter`, unless it is None, and then acts like CheckSignals.
bool Report(PyObject* meter, uint64_t done, uint64_t total);

// Returns the memory that `object` stands for. It is an int, which is trusted to be the address of
// `size` bytes, or a buffer of that size, which the caller must keep alive. Returns false with an
// exception set otherwise.
bool AddressOf(PyObject* object, uint64_t size, std::byte*& address);

// The content of a capsule. A forked child has none of gRPC's threads and shares its parent's
// sockets, so it never frees what the parent made.
template <typename T>
struct Handle {
  std::shared_ptr<T> object;
  pid_t process = getpid();
};

template <typename T>
PyObject* Wrap(std::shared_ptr<T> object) {
  return PyCapsule_New(new Handle<T>{std::move(object)}, typeid(T).name(), [](PyObject* capsule) {
    auto* handle = static_cast<Handle<T>*>(PyCapsule_GetPointer(capsule, typeid(T).name()));
    if (handle->process != getpid()) return;
    // Freeing a call waits for gRPC to end it.
    PyThreadState* thread = PyEval_SaveThread();
    delete handle;
    PyEval_RestoreThread(thread);
  });
}

// Converts a capsule to a std::shared_ptr<T>. Returns 0, with an exception set, if it is not one.
template <typename T>
int Unwrap(PyObject* capsule, void* object) {
  const auto* handle = static_cast<Handle<T>*>(PyCapsule_GetPointer(capsule, typeid(T).name()));
  if (handle == nullptr) return 0;
  *static_cast<std::shared_ptr<T>*>(object) = handle->object;
  return 1;
}

// Converts bytes to a std::string_view, which is valid while the bytes are.
int ViewBytes(PyObject* bytes, void* view);
PyObject* NewBytes(const std::string& bytes);

}  // namespace gradwire::native
