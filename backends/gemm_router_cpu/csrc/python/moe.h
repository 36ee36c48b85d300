// A whole layer of experts as one callable. For a few tokens, Python between its sort, its two
// GEMMs and its sum would take a third of the time.
#pragma once

#include <Python.h>

#include "moe/sort_and_sum.h"
#include "python/kernel.h"

namespace gemm {
namespace {

struct Moe {
  // The places of the first operands in a call's tuple. The weights' parts follow.
  enum { kWeights, kFirstBias, kSecondBias };

  PyObject* given;  // the arguments of `bind_moe`, which keep the kernels alive
  Kernel* kernels[2];
  Index places[2][Kernel::kParts];  // of each part in that tuple, or -1
  Index top_k;
  bool wide_ids;
  FloatType weights, out;
};

// moe(out, x, ids, operands)
PyObject* run_moe(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  const Moe& moe = *static_cast<Moe*>(PyCapsule_GetPointer(self, nullptr));
  if (count != 4) return PyErr_Format(PyExc_TypeError, "a layer takes out, x, ids and operands");
  Addresses address(*moe.kernels[0]);
  auto operand = [&](Index place) {
    return place < 0 || address.failed ? nullptr : address.of(PyTuple_GetItem(args[3], place));
  };
  char *out = address.of(args[0]), *x = address.of(args[1]), *ids = address.of(args[2]);
  const char* weights = operand(Moe::kWeights);
  Operands o[2] = {};
  for (int i = 0; i < 2; ++i) {
    o[i].alpha = 1, o[i].bias = operand(Moe::kFirstBias + i);
    for (int part = 0; part < Kernel::kParts; ++part)
      o[i].*kPartFields[part] = operand(moe.places[i][part]);
  }
  if (address.failed) return nullptr;
  if (!out || !x || !ids || !weights || !o[0].weight || !o[1].weight)
    return PyErr_Format(PyExc_ValueError, "an operand has no memory");
  const int threads = thread_count(*moe.kernels[0]);
  if (!threads) return nullptr;

  // The second GEMM's output takes the place of the first one's input.
  const Params &first = moe.kernels[0]->plan.params, &second = moe.kernels[1]->plan.params;
  const Index slots = first.m, row_bytes = first.k * bytes_of(first.x);
  const Index rows_bytes = round_up(slots * std::max(row_bytes, 4 * second.n), kCacheLine);
  const Index hidden_bytes = round_up(slots * second.k * bytes_of(second.x), kCacheLine);
  Scratch scratch(*moe.kernels[0], rows_bytes + hidden_bytes + 4 * (2 * slots + first.batch));
  if (!scratch.memory) return nullptr;
  char *rows = scratch.memory, *hidden = rows + rows_bytes;
  float* scales = reinterpret_cast<float*>(hidden + hidden_bytes);
  std::int32_t *places = reinterpret_cast<std::int32_t*>(scales + slots), *offsets = places + slots;

  place_slots(ids, moe.wide_ids, slots, first.batch, offsets, places);
  scatter_slots(x, {weights, moe.weights}, places, slots, moe.top_k, row_bytes, rows, scales,
                threads);
  o[0].offsets = o[1].offsets = reinterpret_cast<const char*>(offsets);
  o[0].x = rows, o[0].out = hidden;
  o[1].x = hidden, o[1].out = rows, o[1].row_scale = reinterpret_cast<const char*>(scales);
  if (!launch(*moe.kernels[0], o[0], threads) || !launch(*moe.kernels[1], o[1], threads))
    return nullptr;
  sum_slots(reinterpret_cast<const float*>(rows), places, slots / moe.top_k, moe.top_k, second.n,
            moe.out, out, threads);
  Py_RETURN_NONE;
}

// An "O&" converter, from a FloatType's name.
int to_float_type(PyObject* name, void* to) {
  Fields::convert("dtype", name, *static_cast<FloatType*>(to));
  return !PyErr_Occurred();
}

// bind_moe(two kernels, the places of each one's parts, top_k, wide_ids, weights' type, out's type)
PyObject* bind_moe(PyObject*, PyObject* args) {
  static PyMethodDef method = {"moe", entry(run_moe), METH_FASTCALL, nullptr};
  Moe moe{};
  PyObject *kernels[2], *places[2];
  Py_ssize_t top_k;
  int wide_ids;
  if (!PyArg_ParseTuple(args, "(OO)(OO)npO&O&", kernels, kernels + 1, places, places + 1, &top_k,
                        &wide_ids, to_float_type, &moe.weights, to_float_type, &moe.out))
    return nullptr;
  moe.top_k = top_k, moe.wide_ids = wide_ids;
  for (int i = 0; i < 2; ++i) {
    if (!PyCFunction_Check(kernels[i]) || PyCFunction_GetFunction(kernels[i]) != entry(run))
      return PyErr_Format(PyExc_TypeError, "%R is not a kernel", kernels[i]);
    moe.kernels[i] =
        static_cast<Kernel*>(PyCapsule_GetPointer(PyCFunction_GetSelf(kernels[i]), nullptr));
    for (int part = 0; part < Kernel::kParts; ++part) {
      PyObject* place = PyTuple_GetItem(places[i], part);
      if (place) moe.places[i][part] = PyLong_AsLongLong(place);
      if (PyErr_Occurred()) return nullptr;
    }
  }
  return as_function(method, moe, args);
}

}  // namespace
}  // namespace gemm
