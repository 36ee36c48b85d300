// Reads a plan from the keyword arguments that binding.py gives. Python keeps it as opaque bytes.
#pragma once

#include <Python.h>

#include "blockwise/records.h"
#include "isa/entry.h"

namespace gemm {
namespace {

struct Plan {
  Params params;
  const Isa* isa;
};

// Converts keyword arguments by name. After the first error, it leaves that error set and does
// nothing more.
class Fields {
 public:
  explicit Fields(PyObject* keywords) : keywords_(keywords) {}

  template <class T>
  void read(const char* name, T& to) {
    if (failed_) return;
    if (PyObject* value = PyDict_GetItemString(keywords_, name))
      ++count_, convert(name, value, to);
    else
      PyErr_Format(PyExc_TypeError, "the plan lacks the field %s", name);
    failed_ = PyErr_Occurred();
  }

  // Whether every field was valid, and there were no others.
  bool finish() const {
    if (!failed_ && count_ != PyDict_Size(keywords_))
      PyErr_SetString(PyExc_TypeError, "the plan has a field that the kernels do not know");
    return !PyErr_Occurred();
  }

  static void convert(const char*, PyObject* value, Index& to) { to = PyLong_AsLongLong(value); }
  static void convert(const char*, PyObject* value, float& to) { to = PyFloat_AsDouble(value); }
  static void convert(const char*, PyObject* value, bool& to) { to = PyObject_IsTrue(value) > 0; }

  static void convert(const char*, PyObject* value, const Isa*& to) {
    const char* text = PyUnicode_AsUTF8AndSize(value, nullptr);
    if (!text) return;
    for (const Isa* isa : kIsas)
      if (!std::strcmp(isa->name, text) && isa->supported()) return void(to = isa);
    PyErr_Format(PyExc_ValueError, "this CPU cannot run the %s kernels", text);
  }

  template <class Enum>
  static void convert(const char* name, PyObject* value, Enum& to) {
    const char* text = PyUnicode_AsUTF8AndSize(value, nullptr);
    if (!text) return;
    for (int i = 0; const char* known = name_of(Enum(i)); ++i)
      if (!std::strcmp(known, text)) return void(to = Enum(i));
    PyErr_Format(PyExc_ValueError, "the kernels do not know %s=%R", name, value);
  }

 private:
  PyObject* const keywords_;
  Py_ssize_t count_ = 0;
  bool failed_ = false;
};

// Returns what the kernels would get wrong about this weight, or null.
const char* unsupported(const Params& p) {
  const bool e2m1 = p.weight == WeightType::kE2M1;
  const Index size = p.group_size;
  if (p.weight == WeightType::kBlockwise
          ? !has_group_size(p.blockwise, size)
          : size != 0 && size != 32 && size != 64 && size != 128 && !(size == 16 && e2m1))
    return "that group_size";
  if (p.scale_rows != 1 && p.scale_rows != 128 && p.scale_rows < p.n) return "those scale_rows";
  if (e2m1 && bytes_of(p.scale) != 1) return "float scales";  // E2M1ToBf16 could not fold them
  if (p.act_order && !info_of(p.weight).has(WeightInfo::kAllowsActOrder)) return "act-order";
  return nullptr;
}

// plan(**fields) -> bytes. common/params.h explains the fields.
PyObject* make_plan(PyObject*, PyObject* args, PyObject* keywords) {
  if (PyTuple_Size(args) || !keywords)
    return PyErr_Format(PyExc_TypeError, "a plan takes its fields by name");
  Plan plan{};
  Params& p = plan.params;
  Fields fields(keywords);
  fields.read("isa", plan.isa);
  fields.read("batch", p.batch);
  fields.read("m", p.m);
  fields.read("n", p.n);
  fields.read("k", p.k);
  fields.read("x_batch_stride", p.x_batch_stride);
  fields.read("x_row_stride", p.x_row_stride);
  fields.read("w_batch_stride", p.w_batch_stride);
  fields.read("w_row_stride", p.w_row_stride);
  fields.read("w_k_stride", p.w_k_stride);
  fields.read("bias_batch_stride", p.bias_batch_stride);
  fields.read("group_size", p.group_size);
  fields.read("groups", p.groups);
  fields.read("scale_rows", p.scale_rows);
  fields.read("scale_batch_stride", p.scale_batch_stride);
  fields.read("global_batch_stride", p.global_batch_stride);
  fields.read("global_row_stride", p.global_row_stride);
  fields.read("alpha_stride", p.alpha_stride);
  fields.read("input_scale_stride", p.input_scale_stride);
  fields.read("g_idx_stride", p.g_idx_stride);
  fields.read("splits", p.splits);
  fields.read("x", p.x);
  fields.read("bias", p.bias);
  fields.read("residual", p.residual);
  fields.read("out", p.out);
  fields.read("weight", p.weight);
  fields.read("blockwise", p.blockwise);
  fields.read("scale", p.scale);
  fields.read("layout", p.layout);
  fields.read("act_quant_code", p.act_quant.code);
  fields.read("act_quant_scale", p.act_quant.scale);
  fields.read("act_quant_block", p.act_quant.block);
  fields.read("activation", p.activation);
  fields.read("gating", p.gating);
  fields.read("activation_arg0", p.activation_args[0]);
  fields.read("activation_arg1", p.activation_args[1]);
  fields.read("activation_arg2", p.activation_args[2]);
  fields.read("grouped", p.grouped);
  fields.read("act_order", p.act_order);
  fields.read("dynamic", p.dynamic);
  fields.read("invariant", p.invariant);
  if (!fields.finish()) return nullptr;

  if (std::min({p.batch, p.m, p.n, p.k}) < 1)
    return PyErr_Format(PyExc_ValueError, "the product is empty");
  if (const char* what = unsupported(p))
    return PyErr_Format(PyExc_ValueError, "the kernels cannot read %s with %s", name_of(p.weight),
                        what);
  p.max_m_block = plan.isa->max_m_block, p.amx = plan.isa->amx;
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(&plan), sizeof plan);
}

bool read_plan(PyObject* bytes, Plan& plan) {
  char* data;
  Py_ssize_t size;
  if (PyBytes_AsStringAndSize(bytes, &data, &size)) return false;
  if (size != sizeof plan) return PyErr_SetString(PyExc_TypeError, "not a plan"), false;
  std::memcpy(&plan, data, sizeof plan);
  return true;
}

}  // namespace
}  // namespace gemm
