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
  long last_threads;
  Schedule last;
};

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
    const char** fields[] = {&o.weight, &o.scales, &o.zeros, &o.global_scale, &o.input_scale,
                             &o.g_idx,  &o.mins,   &o.high,  &o.super_scales, &o.super_mins};
    for (int i = 0; i < Kernel::kParts; ++i) *fields[i] = address.of_part(parts, kernel.parts[i]);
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

// kernel(out, x, weight, extras)
PyObject* run(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  Kernel& kernel = *static_cast<Kernel*>(PyCapsule_GetPointer(self, nullptr));
  const Plan& plan = kernel.plan;
  Operands operands = {};
  if (!read_operands(kernel, args, count, operands)) return nullptr;
  PyObject* team = PyObject_CallNoArgs(kernel.threads);
  const long threads = team ? PyLong_AsLong(team) : -1;
  Py_XDECREF(team);
  if (threads == -1 && PyErr_Occurred()) return nullptr;

  // Another thread may call this kernel whenever Python runs, so the sizes are read last, and they
  // and the schedule are copied.
  if (plan.params.dynamic && !read_sizes(kernel, args[1], args[2])) return nullptr;
  const Params p = plan.params;
  if (p.grouped || threads != kernel.last_threads)
    kernel.last = make_schedule(p, operands, int(threads)), kernel.last_threads = threads;
  const Schedule s = kernel.last;
  alignas(kCacheLine) char small[kStackScratch];
  char* scratch = small;
  PyObject* owner = nullptr;
  if (s.scratch_bytes > kStackScratch) {
    owner = PyObject_CallFunction(kernel.allocate, "L", (long long)s.scratch_bytes);
    Py_ssize_t address;
    PyObject* tensor;
    if (!owner || !PyArg_ParseTuple(owner, "nO", &address, &tensor)) {
      Py_XDECREF(owner);
      return nullptr;
    }
    scratch = reinterpret_cast<char*>(address);
  }
  PyThreadState* state =
      double(p.batch * p.m) * double(p.n * p.k) >= kUnlockWork ? PyEval_SaveThread() : nullptr;
  plan.isa->run(p, operands, s, scratch);
  if (state) PyEval_RestoreThread(state);
  Py_XDECREF(owner);
  Py_RETURN_NONE;
}

template <class Function>
PyCFunction entry(Function* function) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

void release(PyObject* capsule) {
  Kernel* kernel = static_cast<Kernel*>(PyCapsule_GetPointer(capsule, nullptr));
  Py_DECREF(kernel->given);
  delete kernel;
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
  Kernel* kept = new (std::nothrow) Kernel(kernel);
  PyObject* capsule = kept ? PyCapsule_New(kept, nullptr, release) : PyErr_NoMemory();
  if (!capsule) return delete kept, nullptr;
  kept->given = Py_NewRef(args);
  PyObject* function = PyCFunction_New(&method, capsule);
  Py_DECREF(capsule);
  return function;
}

}  // namespace
}  // namespace gemm
