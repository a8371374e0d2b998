#include "client/native/python.h"

#include <chrono>
#include <new>
#include <utility>

#include "gradwire/error.h"

namespace gradwire::native {
namespace {

using Clock = std::chrono::steady_clock;

// The least time between two checks for signals. A waiting call checks every 50 ms, and this is
// shorter, so that none of those checks is skipped.
constexpr std::chrono::milliseconds kSignalPause{40};

// A WithoutGil in progress. They nest when a signal handler or a meter uses the client.
struct Section {
  PyThreadState* thread;
  Clock::time_point checked = Clock::now();
  bool raised = false;
};

thread_local Section* current_section = nullptr;
PyObject* failure_type = nullptr;
PyObject* ended_type = nullptr;

// Runs `work` with the GIL. It returns false if it has raised.
void WithGil(Section& section, absl::FunctionRef<bool()> work) {
  current_section = nullptr;
  PyEval_RestoreThread(section.thread);
  section.raised = !work();
  section.thread = PyEval_SaveThread();
  current_section = &section;
}

void Raise(const absl::Status& status) {
  if (status == Ended()) return PyErr_SetNone(ended_type);
  const std::optional<Reason> reason = ReasonOf(status);
  const std::string message(status.message());
  PyObject* details =
      Py_BuildValue("(ssN)", absl::StatusCodeToString(status.code()).c_str(),
                    std::string(reason ? NameOf(*reason) : "").c_str(),
                    PyUnicode_DecodeUTF8(message.data(), std::ssize(message), "replace"));
  if (details != nullptr) PyErr_SetObject(failure_type, details);
  Py_XDECREF(details);
}

}  // namespace

bool AddExceptions(PyObject* module) {
  ended_type = PyErr_NewException("gradwire._transport._native.Ended", nullptr, nullptr);
  failure_type = PyErr_NewException("gradwire._transport._native.Failure", nullptr, nullptr);
  return PyModule_AddObjectRef(module, "Failure", failure_type) == 0 &&
         PyModule_AddObjectRef(module, "Ended", ended_type) == 0;
}

absl::Status Ended() { return absl::CancelledError("the extension's read found the call ended"); }

bool WithoutGil(absl::FunctionRef<absl::Status()> work) {
  Section section{PyEval_SaveThread()};
  current_section = &section;
  absl::Status status;
  bool out_of_memory = false;
  try {
    status = work();
  } catch (const std::bad_alloc&) {
    out_of_memory = true;
  } catch (const std::system_error& error) {
    // A thread could not be started.
    status = absl::ResourceExhaustedError(error.what());
  }
  current_section = nullptr;
  PyEval_RestoreThread(section.thread);
  if (section.raised) return false;
  if (out_of_memory) PyErr_NoMemory();
  if (!status.ok()) Raise(status);
  return status.ok() && !out_of_memory;
}

bool CheckSignals() {
  Section* section = current_section;
  if (section == nullptr) return true;
  if (!section->raised && Clock::now() - section->checked >= kSignalPause) {
    if (gettid() == getpid()) WithGil(*section, [] { return PyErr_CheckSignals() == 0; });
    section->checked = Clock::now();
  }
  return !section->raised;
}

bool Report(PyObject* meter, uint64_t done, uint64_t total) {
  if (meter != Py_None && !current_section->raised) {
    WithGil(*current_section, [&] {
      PyObject* result = PyObject_CallFunction(meter, "KK", done, total);
      Py_XDECREF(result);
      return result != nullptr;
    });
  }
  return CheckSignals();
}

bool AddressOf(PyObject* object, uint64_t size, std::byte*& address) {
  if (PyLong_CheckExact(object)) {
    address = static_cast<std::byte*>(PyLong_AsVoidPtr(object));
    return address != nullptr || PyErr_Occurred() == nullptr;
  }
  Py_buffer buffer;
  if (PyObject_GetBuffer(object, &buffer, PyBUF_SIMPLE) != 0) return false;
  address = static_cast<std::byte*>(buffer.buf);
  const bool fits = std::cmp_equal(buffer.len, size);
  PyBuffer_Release(&buffer);
  if (!fits) PyErr_SetString(PyExc_ValueError, "a tensor's memory does not match its spec");
  return fits;
}

int ViewBytes(PyObject* bytes, void* view) {
  char* data = nullptr;
  Py_ssize_t size = 0;
  if (PyBytes_AsStringAndSize(bytes, &data, &size) != 0) return 0;
  *static_cast<std::string_view*>(view) = {data, static_cast<size_t>(size)};
  return 1;
}

PyObject* NewBytes(const std::string& bytes) {
  return PyBytes_FromStringAndSize(bytes.data(), std::ssize(bytes));
}

}  // namespace gradwire::native
