// The Python module. _native.pyi has its signatures.
#include <Python.h>

#include "moe/sort_and_sum.h"
#include "python/kernel.h"
#include "python/moe.h"
#include "python/plan.h"

namespace gemm {
namespace {

PyObject* instruction_sets(PyObject*, PyObject*) {
  PyObject* names = PyList_New(0);
  for (const Isa* isa : kIsas) {
    if (!names || !isa->supported()) continue;
    PyObject* name = PyUnicode_FromString(isa->name);
    if (!name || PyList_Append(names, name)) Py_CLEAR(names);
    Py_XDECREF(name);
  }
  return names;
}

// Describes the schedule of a plan, for tests.
PyObject* schedule(PyObject*, PyObject* args) {
  PyObject* bytes;
  int threads;
  Plan plan;
  if (!PyArg_ParseTuple(args, "Oi", &bytes, &threads) || !read_plan(bytes, plan)) return nullptr;
  if (plan.params.grouped)
    return PyErr_Format(PyExc_ValueError, "a grouped schedule depends on the offsets");
  const Schedule s = make_schedule(plan.params, {}, threads);
  using Long = long long;
  return Py_BuildValue("{sisLs(LLL)sLsL}", "threads", s.threads, "tasks",
                       Long(s.m_blocks_per_wave * s.n_blocks * s.splits), "task", Long(s.m_block),
                       Long(s.n_block), Long(std::min(s.split_steps * kKStep, plan.params.k)),
                       "splits", Long(s.splits), "scratch", Long(s.scratch_bytes));
}

template <class T>
T* at(Py_ssize_t address) {
  return reinterpret_cast<T*>(address);
}

PyObject* sort(PyObject*, PyObject* args) {
  Py_ssize_t x, ids, weights, rows, offsets, scales, places, slots, top_k, experts, row_bytes;
  int wide_ids, threads;
  FloatType type;
  if (!PyArg_ParseTuple(args, "(nnnnnnn)(nnnn)pO&i", &x, &ids, &weights, &rows, &offsets, &scales,
                        &places, &slots, &top_k, &experts, &row_bytes, &wide_ids, to_float_type,
                        &type, &threads))
    return nullptr;
  std::int32_t* order = at<std::int32_t>(places);
  PyThreadState* state = PyEval_SaveThread();
  place_slots(at<char>(ids), wide_ids, slots, experts, at<std::int32_t>(offsets), order);
  scatter_slots(at<char>(x), {at<char>(weights), type}, order, slots, top_k, row_bytes,
                at<char>(rows), at<float>(scales), threads);
  PyEval_RestoreThread(state);
  Py_RETURN_NONE;
}

PyObject* sum(PyObject*, PyObject* args) {
  Py_ssize_t y, places, out, tokens, top_k, n;
  int threads;
  FloatType type;
  if (!PyArg_ParseTuple(args, "(nnn)(nnn)O&i", &y, &places, &out, &tokens, &top_k, &n,
                        to_float_type, &type, &threads))
    return nullptr;
  PyThreadState* state = PyEval_SaveThread();
  sum_slots(at<float>(y), at<std::int32_t>(places), tokens, top_k, n, type, at<char>(out), threads);
  PyEval_RestoreThread(state);
  Py_RETURN_NONE;
}

PyMethodDef kMethods[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS, nullptr},
    {"plan", entry(make_plan), METH_VARARGS | METH_KEYWORDS, nullptr},
    {"schedule", schedule, METH_VARARGS, nullptr},
    {"bind", bind, METH_VARARGS, nullptr},
    {"bind_moe", bind_moe, METH_VARARGS, nullptr},
    {"sort", sort, METH_VARARGS, nullptr},
    {"sum", sum, METH_VARARGS, nullptr},
    {},
};

PyModuleDef kModule = {
    PyModuleDef_HEAD_INIT, "_native", nullptr, 0, kMethods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace gemm

PyMODINIT_FUNC PyInit__native() { return PyModuleDef_Init(&gemm::kModule); }
