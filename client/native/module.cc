// The functions of gradwire._transport._native, which only convert arguments and results. The file
// _native.pyi in that package describes them.
#include "absl/strings/str_split.h"
#include "client/cpp/patch.h"
#include "client/cpp/sent_copy.h"
#include "client/native/download.h"
#include "client/native/python.h"
#include "client/native/rpc.h"
#include "client/native/upload.h"
#include "common/base/status_macros.h"
#include "common/codec/topk.h"
#include "common/tensor/topk_specs.h"
#include "common/wire/chunks.h"

namespace gradwire::native {
namespace {

using internal::Connection;
using internal::Patch;
using internal::SentCopy;
using Addresses = std::vector<std::byte*>;

// Each returns the function that converts a Python object to its type of argument, or returns 0.
template <typename T>
auto ConverterFor(const std::shared_ptr<T>& /*handle*/) {
  return Unwrap<T>;
}
auto ConverterFor(std::string_view /*bytes*/) { return ViewBytes; }
auto ConverterFor(PyObject* /*object*/) {
  return +[](PyObject* object, void* out) {
    *static_cast<PyObject**>(out) = object;
    return 1;
  };
}
template <typename T>
  requires std::is_arithmetic_v<T>
auto ConverterFor(T /*number*/) {
  return +[](PyObject* number, void* out) {
    if constexpr (std::is_floating_point_v<T>) {
      *static_cast<T*>(out) = PyFloat_AsDouble(number);
    } else {
      *static_cast<T*>(out) = static_cast<T>(PyLong_AsSize_t(number));
    }
    return PyErr_Occurred() == nullptr ? 1 : 0;
  };
}

// Calls `function` with the converted items of the tuple `given`.
template <typename... Arguments>
PyObject* Apply(PyObject* (*function)(Arguments...), PyObject* given) {
  if (PyTuple_Size(given) != sizeof...(Arguments))
    return PyErr_Format(PyExc_TypeError, "expected %zu arguments", sizeof...(Arguments));
  std::tuple<std::decay_t<Arguments>...> arguments;
  [[maybe_unused]] Py_ssize_t next = 0;
  const auto convert = [&](auto&... each) {
    return (... &&
            (ConverterFor(each)(PyTuple_GetItem(given, next++), static_cast<void*>(&each)) != 0));
  };
  return std::apply(convert, arguments) ? std::apply(function, arguments) : nullptr;
}

template <auto kFunction>
constexpr PyMethodDef Define(const char* name) noexcept {
  return {name, [](PyObject*, PyObject* given) { return Apply(kFunction, given); }, METH_VARARGS};
}

// Like WithoutGil, for work that returns no status. It can still run out of memory.
bool RunWithoutGil(absl::FunctionRef<void()> work) {
  return WithoutGil([&] {
    work();
    return absl::OkStatus();
  });
}

PyObject* NoneIf(bool ok) { return ok ? Py_NewRef(Py_None) : nullptr; }

// Runs `work` without the GIL, and returns None.
PyObject* Perform(absl::FunctionRef<absl::Status()> work) { return NoneIf(WithoutGil(work)); }

// Runs `work` without the GIL, and returns a handle to what it makes.
template <typename T>
PyObject* Make(absl::FunctionRef<absl::StatusOr<std::shared_ptr<T>>()> work) {
  std::shared_ptr<T> made;
  const bool ok = WithoutGil([&] {
    GW_ASSIGN_OR_RETURN(made, work());
    return absl::OkStatus();
  });
  return ok ? Wrap(std::move(made)) : nullptr;
}

// Converts a list that has the memory of each tensor from index `first` on, or of its residual.
bool AddressesOf(PyObject* list, const Layout* layout, size_t first, Addresses& addresses,
                 bool of_residuals = false) {
  const Py_ssize_t count = PyList_Size(list);
  if (count < 0) return false;
  if (layout == nullptr || first + count > layout->size()) {
    PyErr_SetString(PyExc_IndexError, "the bundle has fewer tensors");
    return false;
  }
  addresses.resize(count);
  for (Py_ssize_t i = 0; i < count; ++i) {
    const Layout::Entry& entry = (*layout)[first + i];
    const uint64_t size = of_residuals ? entry.elements * sizeof(float) : entry.plain_bytes();
    if (!AddressOf(PyList_GetItem(list, i), size, addresses[i])) return false;
  }
  return true;
}

bool SpanOf(PyObject* buffer, std::span<std::byte>& bytes) {
  const Py_ssize_t size = PyObject_Length(buffer);
  std::byte* address = nullptr;
  if (size < 0 || !AddressOf(buffer, size, address)) return false;
  bytes = {address, static_cast<size_t>(size)};
  return true;
}

PyObject* NewList(size_t size, absl::FunctionRef<uint64_t(size_t)> item) {
  PyObject* list = PyList_New(static_cast<Py_ssize_t>(size));
  for (Py_ssize_t i = 0; list != nullptr && std::cmp_less(i, size); ++i) {
    PyObject* number = PyLong_FromUnsignedLongLong(item(i));
    if (number == nullptr || PyList_SetItem(list, i, number) != 0) Py_CLEAR(list);
  }
  return list;
}

PyObject* Connect(std::string_view address, double keepalive, uint64_t stream_window,
                  bool shared_memory, bool tls, std::string_view ca, std::string_view cert,
                  std::string_view key, std::string_view server_name) {
  // Python names the worker in its own requests, and tunes the allocator itself.
  ClientOptions options{.worker = "python",
                        .keepalive = Seconds(keepalive),
                        .stream_window = stream_window,
                        .keep_freed_memory = false,
                        .shared_memory = shared_memory};
  if (tls)
    options.tls = {std::string(ca), std::string(cert), std::string(key), std::string(server_name)};
  return Make<Connection>([&] { return Connection::Create(address, options); });
}

PyObject* SetToken(const std::shared_ptr<Connection>& connection, std::string_view token) {
  connection->set_token(std::string(token));
  Py_RETURN_NONE;
}

PyObject* ProbeServer(const std::shared_ptr<Connection>& connection, double timeout) {
  return Perform([&] { return Probe(*connection, Seconds(timeout)); });
}

PyObject* Disconnect(const std::shared_ptr<Connection>& connection) {
  connection->scope().Cancel();
  Py_RETURN_NONE;
}

PyObject* ParseLayout(std::string_view specs) {
  return Make<Layout>([&]() -> absl::StatusOr<std::shared_ptr<Layout>> {
    v1::TensorChunk chunk;
    if (!chunk.ParseFromString(specs)) return absl::InvalidArgumentError("the specs are malformed");
    auto layout = std::make_shared<Layout>();
    GW_RETURN_IF_ERROR(wire::AddSpecs(chunk, *layout));
    return layout;
  });
}

PyObject* Checksums(const std::shared_ptr<Layout>& layout, PyObject* list) {
  Addresses tensors;
  if (!AddressesOf(list, layout.get(), 0, tensors)) return nullptr;
  std::vector<uint64_t> sums(tensors.size());
  const bool ok = RunWithoutGil([&] {
    for (size_t i = 0; i < tensors.size(); ++i) {
      const Layout::Entry& entry = (*layout)[i];
      sums[i] = TensorChecksum(entry.spec.dtype, {tensors[i], entry.plain_bytes()});
    }
  });
  return ok ? NewList(sums.size(), [&](size_t i) { return sums[i]; }) : nullptr;
}

// `headers` has the form "name=value name=value".
PyObject* Start(const std::shared_ptr<Connection>& connection, std::string_view method,
                std::string_view headers) {
  internal::Headers pairs;
  for (const std::string_view header : absl::StrSplit(headers, ' ', absl::SkipEmpty()))
    pairs.push_back(absl::StrSplit(header, '='));
  return Make<Rpc>([&] { return Rpc::Start(connection, method, pairs); });
}

PyObject* Write(const std::shared_ptr<Rpc>& rpc, std::string_view bytes, bool last) {
  return Perform([&] {
    GW_ASSIGN_OR_RETURN(const std::unique_ptr<Message> request, rpc->ParseRequest(bytes));
    rpc->call().Write(*request, last);
    return absl::OkStatus();
  });
}

PyObject* EndSending(const std::shared_ptr<Rpc>& rpc) {
  return NoneIf(RunWithoutGil([&] { rpc->call().EndSending(); }));
}

PyObject* Finish(const std::shared_ptr<Rpc>& rpc) {
  return Perform([&] { return rpc->call().Finish(); });
}

PyObject* Cancel(const std::shared_ptr<Rpc>& rpc) {
  rpc->call().Cancel();
  Py_RETURN_NONE;
}

PyObject* BeginUpload(const std::shared_ptr<Rpc>& rpc, std::string_view bytes,
                      const std::shared_ptr<Layout>& layout, uint8_t encoding, bool overlap) {
  return Make<Upload>([&]() -> absl::StatusOr<std::shared_ptr<Upload>> {
    GW_ASSIGN_OR_RETURN(std::unique_ptr<Message> request, rpc->ParseRequest(bytes));
    return std::make_shared<Upload>(
        rpc, std::move(request), layout,
        overlap ? OverlapChunkBytes(static_cast<Encoding>(encoding)) : kChunkBytes);
  });
}

PyObject* WriteTensors(const std::shared_ptr<Upload>& upload, size_t first, PyObject* tensor_list,
                       PyObject* residual_list, PyObject* meter) {
  Addresses tensors;
  Addresses residuals;
  if (!AddressesOf(tensor_list, &upload->layout(), first, tensors) ||
      !AddressesOf(residual_list, &upload->layout(), first, residuals, /*of_residuals=*/true)) {
    return nullptr;
  }
  if (!residuals.empty()) residuals.resize(tensors.size());
  auto kept = std::make_shared<Chunks>();
  if (!WithoutGil([&] { return upload->WriteTensors(first, tensors, residuals, *kept, meter); }))
    return nullptr;
  return residuals.empty() ? Py_NewRef(Py_None) : Wrap(std::move(kept));
}

PyObject* WriteChunks(const std::shared_ptr<Upload>& upload, const std::shared_ptr<Chunks>& chunks,
                      PyObject* meter) {
  return NoneIf(RunWithoutGil([&] { upload->WriteChunks(*chunks, meter); }));
}

PyObject* WriteBytes(const std::shared_ptr<Upload>& upload, PyObject* buffer, PyObject* meter) {
  std::span<std::byte> bytes;
  return SpanOf(buffer, bytes) ? Perform([&] { return upload->WriteBytes(bytes, meter); })
                               : nullptr;
}

PyObject* IsUploading(const std::shared_ptr<Upload>& upload) {
  return PyBool_FromLong(upload->is_open() ? 1 : 0);
}

PyObject* Read(const std::shared_ptr<Rpc>& rpc) {
  auto download = std::make_shared<Download>(rpc);
  if (!WithoutGil([&] { return download->Read(); })) return nullptr;
  return Py_BuildValue("(NN)", NewBytes(download->TakeFields()),
                       download->has_chunk() ? Wrap(download) : Py_NewRef(Py_None));
}

PyObject* ReadSpecs(const std::shared_ptr<Download>& download) {
  std::string specs;
  const bool ok = WithoutGil([&] {
    GW_ASSIGN_OR_RETURN(specs, download->ReadSpecs());
    return absl::OkStatus();
  });
  return ok ? Py_BuildValue("(NN)", NewBytes(download->TakeFields()), NewBytes(specs)) : nullptr;
}

PyObject* BeginDownload(const std::shared_ptr<Download>& download,
                        const std::shared_ptr<Layout>& layout, bool finds_checksums) {
  download->Begin(layout, finds_checksums);
  Py_RETURN_NONE;
}

PyObject* FillTensors(const std::shared_ptr<Download>& download, size_t first, PyObject* list,
                      PyObject* meter) {
  Addresses tensors;
  if (!AddressesOf(list, download->layout(), first, tensors)) return nullptr;
  return Perform([&] { return download->FillTensors(first, tensors, meter); });
}

PyObject* FillBytes(const std::shared_ptr<Download>& download, PyObject* buffer, PyObject* meter) {
  std::span<std::byte> bytes;
  return SpanOf(buffer, bytes) ? Perform([&] { return download->FillBytes(bytes, meter); })
                               : nullptr;
}

PyObject* EndDownload(const std::shared_ptr<Download>& download, PyObject* meter) {
  if (!WithoutGil([&] { return download->End(meter); })) return nullptr;
  const std::optional<internal::ChecksumDecoder>& checksums = download->checksums();
  return Py_BuildValue(
      "(NN)", NewBytes(download->TakeFields()),
      checksums ? NewList(download->layout()->size(), [&](size_t i) { return checksums->sum(i); })
                : PyList_New(0));
}

PyObject* NewSentCopy() { return Wrap(std::make_shared<SentCopy>()); }

PyObject* KeepOnly(const std::shared_ptr<SentCopy>& copy, const std::shared_ptr<Layout>& layout) {
  return NoneIf(RunWithoutGil([&] { copy->KeepOnly(*layout); }));
}

PyObject* NewUpdate(const SentCopy::Update& update, bool copies_all) {
  if (update.delta) return NewBytes(*update.delta);
  if (!copies_all || update.copy.empty()) return Py_NewRef(Py_None);
  // The view is read-only, although the function takes no const pointer.
  char* start = const_cast<char*>(reinterpret_cast<const char*>(update.copy.data()));
  return PyMemoryView_FromMemory(start, std::ssize(update.copy), PyBUF_READ);
}

PyObject* AdvanceCopy(const std::shared_ptr<SentCopy>& copy, const std::shared_ptr<Layout>& layout,
                      size_t first, PyObject* tensor_list, bool copies_all) {
  Addresses tensors;
  if (!AddressesOf(tensor_list, layout.get(), first, tensors)) return nullptr;
  std::vector<SentCopy::Update> updates;
  const bool ok =
      RunWithoutGil([&] { updates = copy->Advance(*layout, first, tensors, copies_all); });
  PyObject* list = ok ? PyList_New(std::ssize(updates)) : nullptr;
  for (Py_ssize_t i = 0; list != nullptr && i < std::ssize(updates); ++i) {
    PyObject* update = NewUpdate(updates[i], copies_all);
    if (update == nullptr || PyList_SetItem(list, i, update) != 0) Py_CLEAR(list);
  }
  return list;
}

PyObject* NewPatch(const std::shared_ptr<Layout>& sent, PyObject* list) {
  Addresses received;
  if (!AddressesOf(list, sent.get(), 0, received)) return nullptr;
  received.resize(sent->size());
  return Make<Patch>([&]() -> absl::StatusOr<std::shared_ptr<Patch>> {
    GW_ASSIGN_OR_RETURN(Patch patch, Patch::Of(*sent, received));
    return std::make_shared<Patch>(std::move(patch));
  });
}

PyObject* ApplyPatch(const std::shared_ptr<Patch>& patch, size_t first, PyObject* list) {
  Addresses tensors;
  if (!AddressesOf(list, &patch->layout(), first, tensors)) return nullptr;
  std::vector<uint32_t> mismatched;
  const bool ok = RunWithoutGil([&] { mismatched = patch->Apply(first, tensors); });
  return ok ? NewList(mismatched.size(), [&](size_t i) { return mismatched[i]; }) : nullptr;
}

// In this function and the next, `layout` has one dense tensor.
PyObject* PackLargest(const std::shared_ptr<Layout>& layout, PyObject* tensor_list,
                      PyObject* residual_list, bool is_drift) {
  Addresses tensor;
  Addresses residual;
  if (!AddressesOf(tensor_list, layout.get(), 0, tensor) ||
      !AddressesOf(residual_list, layout.get(), 0, residual, /*of_residuals=*/true)) {
    return nullptr;
  }
  std::string packed;
  const bool ok = RunWithoutGil([&] {
    packed = PackTopK((*layout)[0].spec.dtype, tensor.at(0), (*layout)[0].elements,
                      reinterpret_cast<float*>(residual.at(0)), is_drift ? kDecayOfDrifts : 1);
  });
  return ok ? NewBytes(packed) : nullptr;
}

PyObject* ExpandLargest(const std::shared_ptr<Layout>& layout, PyObject* buffer, PyObject* list) {
  Addresses tensor;
  std::span<std::byte> packed;
  if (!SpanOf(buffer, packed) || !AddressesOf(list, layout.get(), 0, tensor)) return nullptr;
  return Perform([&] {
    const Layout::Entry& dense = (*layout)[0];
    const absl::Status status = ExpandTopK(dense.spec.dtype, dense.elements, packed, tensor.at(0));
    return status.ok() ? status : BadTopK(dense.spec, status);
  });
}

constinit std::array methods = {
    Define<Connect>("connect"),
    Define<SetToken>("set_token"),
    Define<ProbeServer>("probe"),
    Define<Disconnect>("disconnect"),
    Define<ParseLayout>("parse_layout"),
    Define<Checksums>("checksums"),
    Define<Start>("start"),
    Define<Write>("write"),
    Define<EndSending>("end_sending"),
    Define<Finish>("finish"),
    Define<Cancel>("cancel"),
    Define<BeginUpload>("begin_upload"),
    Define<WriteTensors>("write_tensors"),
    Define<WriteChunks>("write_chunks"),
    Define<WriteBytes>("write_bytes"),
    Define<IsUploading>("is_uploading"),
    Define<Read>("read"),
    Define<ReadSpecs>("read_specs"),
    Define<BeginDownload>("begin_download"),
    Define<FillTensors>("fill_tensors"),
    Define<FillBytes>("fill_bytes"),
    Define<EndDownload>("end_download"),
    Define<NewSentCopy>("new_sent_copy"),
    Define<KeepOnly>("keep_only"),
    Define<AdvanceCopy>("advance_copy"),
    Define<NewPatch>("new_patch"),
    Define<ApplyPatch>("apply_patch"),
    Define<PackLargest>("pack_topk"),
    Define<ExpandLargest>("expand_topk"),
    PyMethodDef{},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "gradwire._transport._native", nullptr, -1,
                          methods.data()};

}  // namespace
}  // namespace gradwire::native

// NOLINTNEXTLINE(bugprone-reserved-identifier, readability-identifier-naming): CPython's name.
PyMODINIT_FUNC PyInit__native() {
  PyObject* module = PyModule_Create(&gradwire::native::definition);
  if (module != nullptr && !gradwire::native::AddExceptions(module)) Py_CLEAR(module);
  return module;
}
