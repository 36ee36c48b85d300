// The callable that `bind` returns. It asks tensors for their addresses through Python, so that the
// module does not link against torch.
#pragma once

#include <Python.h>

#include <new>

#include "python/plan.h"

namespace gemm {
namespace {

constexpr Index kStackScratch = 64 << 10;  // bytes; more comes from torch's allocator
constexpr double kUnlockWork = 1 << 16;    // multiply-adds that repay releasing the GIL

// What a kernel's calls share.
struct Kernel {
  static constexpr int kParts = 10;

  Plan plan;
  PyObject* given;  // the arguments of `bind`, which keep the other objects here alive

  // The names of a QTensor's parts, in the order of Operands. They are null for a dense weight.
  PyObject* parts[kParts];
  PyObject *data_ptr, *threads, *allocate;

  // For exactly this type, calling data_ptr's C function directly saves half of its time.
  PyTypeObject* plain_type;
  PyCFunction plain_data_ptr;

  // The last schedule. It holds until the thread count or a size changes, unless the GEMM is
  // grouped.
  int last_threads;
  Schedule last;
};

constexpr const char* Operands::* kPartFields[Kernel::kParts] = {
    &Operands::weight,       &Operands::scales,    &Operands::zeros, &Operands::global_scale,
    &Operands::input_scale,  &Operands::g_idx,     &Operands::mins,  &Operands::high,
    &Operands::super_scales, &Operands::super_mins};

// Asks tensors for their addresses, until one fails.
class Addresses {
 public:
  explicit Addresses(const Kernel& kernel) : kernel_(kernel) {}

  // Returns null for None.
  char* of(PyObject* tensor) {
    if (!tensor) failed = true;
    if (failed || tensor == Py_None) return nullptr;
    PyObject* address = Py_TYPE(tensor) == kernel_.plain_type
                            ? kernel_.plain_data_ptr(tensor, nullptr)
                            : PyObject_CallFunctionObjArgs(kernel_.data_ptr, tensor, nullptr);
    void* at = address ? PyLong_AsVoidPtr(address) : nullptr;
    Py_XDECREF(address);
    failed = !at && PyErr_Occurred();
    return static_cast<char*>(at);
  }

  char* of_part(PyObject* parts, PyObject* name) {
    if (failed || name == Py_None) return nullptr;
    PyObject* part = PyObject_GetItem(parts, name);
    char* at = of(part);
    Py_XDECREF(part);
    return at;
  }

  bool failed = false;

 private:
  const Kernel& kernel_;
};

bool read_operands(const Kernel& kernel, PyObject* const* call, Py_ssize_t count, Operands& o) {
  enum { kBias, kAlpha, kOffsets, kRowScale, kResidual, kSaved, kExtras };
  if (count != 4 || PyTuple_Size(call[3]) != kExtras)
    return PyErr_SetString(PyExc_TypeError, "a kernel takes out, x, weight and extras"), false;
  PyObject *weight = call[2], *extras = call[3];
  Addresses address(kernel);
  o.out = address.of(call[0]);
  o.x = address.of(call[1]);
  o.bias = address.of(PyTuple_GetItem(extras, kBias));
  o.offsets = address.of(PyTuple_GetItem(extras, kOffsets));
  o.row_scale = address.of(PyTuple_GetItem(extras, kRowScale));
  o.residual = address.of(PyTuple_GetItem(extras, kResidual));
  PyObject* alpha = PyTuple_GetItem(extras, kAlpha);
  o.alpha = PyFloat_Check(alpha) ? float(PyFloat_AsDouble(alpha)) : 1;
  o.alphas = PyFloat_Check(alpha) ? nullptr : address.of(alpha);
  if (!kernel.parts[0]) {
    o.weight = address.of(weight);
  } else if (!address.failed) {
    static PyObject* const kName = PyUnicode_InternFromString("parts");
    PyObject* parts = kName ? PyObject_GetAttr(weight, kName) : PyErr_NoMemory();
    if (!parts) return false;
    for (int i = 0; i < Kernel::kParts; ++i)
      o.*kPartFields[i] = address.of_part(parts, kernel.parts[i]);
    Py_DECREF(parts);
  }
  if (address.failed) return false;
  if (!o.out || !o.x || !o.weight)
    return PyErr_SetString(PyExc_ValueError, "an operand has no memory"), false;
  return true;
}

// Reads a tuple of three integers, and releases it.
bool read_triple(PyObject* tuple, Index (&to)[3]) {
  const bool fits = tuple && PyTuple_Check(tuple) && PyTuple_Size(tuple) == 3;
  for (int i = 0; fits && i < 3; ++i) to[i] = PyLong_AsLongLong(PyTuple_GetItem(tuple, i));
  if (tuple && !fits) PyErr_SetString(PyExc_ValueError, "an operand lacks three dimensions");
  Py_XDECREF(tuple);
  return !PyErr_Occurred();
}

// Takes N, K and the strides of a batched GEMM from its dense operands.
bool read_sizes(Kernel& kernel, PyObject* x, PyObject* weight) {
  static PyObject* const kShape = PyUnicode_InternFromString("shape");
  static PyObject* const kStride = PyUnicode_InternFromString("stride");
  if (!kShape || !kStride) return PyErr_NoMemory(), false;
  Index shape[3], x_strides[3], w_strides[3];
  if (!read_triple(PyObject_GetAttr(weight, kShape), shape) ||
      !read_triple(PyObject_CallMethodObjArgs(x, kStride, nullptr), x_strides) ||
      !read_triple(PyObject_CallMethodObjArgs(weight, kStride, nullptr), w_strides))
    return false;
  if (shape[1] < 1 || shape[2] < 1)
    return PyErr_SetString(PyExc_ValueError, "the product is empty"), false;
  Params& p = kernel.plan.params;
  const Index size = bytes_of(p.x);
  if (shape[1] != p.n || shape[2] != p.k || size * w_strides[2] != p.w_k_stride)
    kernel.last_threads = 0;
  p.bias_batch_stride = p.bias_batch_stride / p.n * shape[1];
  p.n = shape[1], p.k = shape[2];
  p.x_batch_stride = size * x_strides[0], p.x_row_stride = size * x_strides[1];
  p.w_batch_stride = size * w_strides[0], p.w_row_stride = size * w_strides[1];
  p.w_k_stride = size * w_strides[2];
  return true;
}

// Returns torch's number of threads, or 0 after an error.
int thread_count(const Kernel& kernel) {
  PyObject* count = PyObject_CallNoArgs(kernel.threads);
  const long threads = count ? PyLong_AsLong(count) : 0;
  Py_XDECREF(count);
  return int(std::max(threads, 0L));
}

// Memory for one call. `memory` is null after an error.
class Scratch {
 public:
  Scratch(const Kernel& kernel, Index bytes) {
    if (bytes <= kStackScratch) return;
    owner_ = PyObject_CallFunction(kernel.allocate, "L", (long long)bytes);
    Py_ssize_t address;
    PyObject* tensor;
    const bool given = owner_ && PyArg_ParseTuple(owner_, "nO", &address, &tensor);
    memory = given ? reinterpret_cast<char*>(address) : nullptr;
  }
  Scratch(const Scratch&) = delete;
  ~Scratch() { Py_XDECREF(owner_); }

  char* memory = small_;

 private:
  PyObject* owner_ = nullptr;
  alignas(kCacheLine) char small_[kStackScratch];
};

bool launch(Kernel& kernel, const Operands& operands, int threads) {
  // These two are copied, since another thread may call this kernel whenever Python runs.
  const Params p = kernel.plan.params;
  if (p.grouped || threads != kernel.last_threads)
    kernel.last = make_schedule(p, operands, threads), kernel.last_threads = threads;
  const Schedule s = kernel.last;
  Scratch scratch(kernel, s.scratch_bytes);
  if (!scratch.memory) return false;
  PyThreadState* state =
      double(p.batch * p.m) * double(p.n * p.k) >= kUnlockWork ? PyEval_SaveThread() : nullptr;
  kernel.plan.isa->run(p, operands, s, scratch.memory);
  if (state) PyEval_RestoreThread(state);
  return true;
}

// kernel(out, x, weight, extras)
PyObject* run(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  Kernel& kernel = *static_cast<Kernel*>(PyCapsule_GetPointer(self, nullptr));
  Operands operands = {};
  if (!read_operands(kernel, args, count, operands)) return nullptr;
  const int threads = thread_count(kernel);
  if (!threads) return nullptr;
  // The sizes are read last, so that no other thread's can replace them.
  if (kernel.plan.params.dynamic && !read_sizes(kernel, args[1], args[2])) return nullptr;
  if (!launch(kernel, operands, threads)) return nullptr;
  Py_RETURN_NONE;
}

template <class Function>
PyCFunction entry(Function* function) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

// Makes a function that owns a copy of `record`, and through that `given`.
template <class Record>
PyObject* as_function(PyMethodDef& method, const Record& record, PyObject* given) {
  auto release = [](PyObject* capsule) {
    Record* owned = static_cast<Record*>(PyCapsule_GetPointer(capsule, nullptr));
    Py_DECREF(owned->given);
    delete owned;
  };
  Record* kept = new (std::nothrow) Record(record);
  PyObject* capsule = kept ? PyCapsule_New(kept, nullptr, release) : PyErr_NoMemory();
  if (!capsule) return delete kept, nullptr;
  kept->given = Py_NewRef(given);
  PyObject* function = PyCFunction_New(&method, capsule);
  Py_DECREF(capsule);
  return function;
}

// bind(plan, names of parts or (), Tensor.data_ptr, some tensor's data_ptr, threads, allocate)
PyObject* bind(PyObject*, PyObject* args) {
  static PyMethodDef method = {"kernel", entry(run), METH_FASTCALL, nullptr};
  Kernel kernel{};
  PyObject *bytes, *names, *bound, **p = kernel.parts;
  if (!PyArg_ParseTuple(args, "OO!OOOO", &bytes, &PyTuple_Type, &names, &kernel.data_ptr, &bound,
                        &kernel.threads, &kernel.allocate) ||
      !PyArg_ParseTuple(names, Py_SIZE(names) ? "OOOOOOOOOO" : "", p, p + 1, p + 2, p + 3, p + 4,
                        p + 5, p + 6, p + 7, p + 8, p + 9) ||
      !read_plan(bytes, kernel.plan))
    return nullptr;
  if (PyCFunction_Check(bound) && PyCFunction_GetFlags(bound) == METH_NOARGS) {
    kernel.plain_type = Py_TYPE(PyCFunction_GetSelf(bound));
    kernel.plain_data_ptr = PyCFunction_GetFunction(bound);
  }
  return as_function(method, kernel, args);
}

}  // namespace
}  // namespace gemm
