// A cache hit, without the interpreter. It only reads the guards that fast_path.py has filed, and
// knows nothing of torch but the callables that it is given. Whenever in doubt it returns None, and
// Python builds the call's key.
#include "_calls.h"

enum { kMostTensors = 24, kMostReadings = 8 };

static PyObject *str_parts, *str_identity, *str_record, *str_young, *str_get;

// Calls, each with the value that it must still return.
typedef struct {
  Call calls[kMostReadings];
  PyObject* values[kMostReadings];
  int count;
} Readings;

// Both of these live in capsules. They borrow all their objects from `given`, which they own.
typedef struct {
  PyObject *given, *guards, *qtensor, *later_fields, *is_freed;
  Readings watchers;
  Py_ssize_t max_alignment;
  Method numel, data_ptr, storage_offset;
} Context;

typedef struct {
  PyObject *given, *options, *fits, *plan;
  Readings readings;
  Py_ssize_t alignment;
  Call allocate, kernel;
} Guard;

typedef struct {
  PyObject* items[kMostTensors];  // owned
  int count;
} Tensors;

// One call's arguments, and what is found for it.
typedef struct {
  PyObject *x, *weight, *extras, *options, *out;
  int below_op;
  Tensors tensors;
  PyObject *outline, *guards;  // owned
} Request;

static int add(Tensors* tensors, PyObject* tensor) {
  if (tensors->count == kMostTensors) return 0;
  tensors->items[tensors->count++] = Py_NewRef(tensor);
  return 1;
}

static int add_parts(Tensors* tensors, PyObject* qtensor) {
  PyObject *parts = PyObject_GetAttr(qtensor, str_parts), *part;
  int added = parts && PyDict_Check(parts);
  for (Py_ssize_t at = 0; added && PyDict_Next(parts, &at, NULL, &part);)
    added = add(tensors, part);
  Py_XDECREF(parts);
  return added;
}

static int equal(PyObject* a, PyObject* b) {
  return a == b || PyObject_RichCompareBool(a, b, Py_EQ) == 1;
}

static int unchanged(const Readings* readings) {
  for (int i = 0; i < readings->count; ++i) {
    PyObject* value = call(&readings->calls[i]);
    const int same = value && equal(value, readings->values[i]);
    Py_XDECREF(value);
    if (!same) return 0;
  }
  return 1;
}

// Takes an optional operand, and appends two bits for its kind to `kinds`.
static int add_optional(Tensors* tensors, PyObject* value, long long* kinds) {
  enum { kAbsent, kOne, kNumber, kTensor } kind = kTensor;
  if (value == Py_None) kind = kAbsent;
  if (PyFloat_CheckExact(value)) kind = PyFloat_AsDouble(value) == 1.0 ? kOne : kNumber;
  *kinds = *kinds << 2 | kind;
  return kind != kTensor || add(tensors, value);
}

// Gathers the call's tensors, and makes its outline: enough to tell most calls apart.
static PyObject* make_outline(const Context* context, Request* request) {
  PyObject *x = request->x, *weight = request->weight, *extras = request->extras;
  Tensors* tensors = &request->tensors;
  const int x_held = (PyObject*)Py_TYPE(x) == context->qtensor;
  const int weight_held = (PyObject*)Py_TYPE(weight) == context->qtensor;
  long long kinds = request->below_op;
  int added = (x_held ? add_parts(tensors, x) : add(tensors, x)) && tensors->count &&
              (weight_held ? add_parts(tensors, weight) : add(tensors, weight)) &&
              add_optional(tensors, request->out, &kinds) && PyTuple_Check(extras);
  for (Py_ssize_t i = 0; added && i < Py_SIZE(extras); ++i)
    added = add_optional(tensors, PyTuple_GetItem(extras, i), &kinds);
  for (Py_ssize_t i = 0; added && i < Py_SIZE(context->later_fields); ++i) {
    PyObject* value = PyObject_GetAttr(extras, PyTuple_GetItem(context->later_fields, i));
    added = value && add_optional(tensors, value, &kinds);
    Py_XDECREF(value);
  }
  if (!added) return NULL;
  PyObject* fields[4] = {call_on(&context->numel, tensors->items[0])};
  if (fields[0])
    fields[1] =
        weight_held ? PyObject_GetAttr(weight, str_identity) : call_on(&context->numel, weight);
  if (fields[1]) fields[2] = x_held ? PyObject_GetAttr(x, str_record) : Py_NewRef(Py_None);
  if (fields[2]) fields[3] = PyLong_FromLongLong(kinds);
  PyObject* found = fields[3] ? PyTuple_Pack(4, fields[0], fields[1], fields[2], fields[3]) : NULL;
  for (int i = 0; i < 4; ++i) Py_XDECREF(fields[i]);
  return found;
}

static size_t to_size(PyObject* number) {
  const size_t value = number ? PyLong_AsSize_t(number) : (size_t)-1;
  Py_XDECREF(number);
  return value;
}

// A freed tensor's address is only its offset, of at most 8 bytes an element. Most real addresses
// are too high to be one, so they need no second question.
static int may_be_freed(const Context* context, PyObject* tensor, size_t address) {
  if ((unsigned long long)address >> 44) return 0;
  const size_t offset = to_size(call_on(&context->storage_offset, tensor));
  if (offset == (size_t)-1) return 1;
  if (address > 8 * offset) return 0;
  PyObject* answer = PyObject_CallFunctionObjArgs(context->is_freed, tensor, NULL);
  Py_XDECREF(answer);
  return answer != Py_False;
}

// The largest power of two, up to the maximum, that divides every address. It is 0 on an error, and
// if a tensor has no memory.
static Py_ssize_t alignment(const Context* context, const Tensors* tensors) {
  size_t bits = (size_t)context->max_alignment;
  for (int i = 0; i < tensors->count; ++i) {
    const size_t address = to_size(call_on(&context->data_ptr, tensors->items[i]));
    if (address == (size_t)-1 || may_be_freed(context, tensors->items[i], address)) return 0;
    bits |= address;
  }
  return (Py_ssize_t)(bits & -bits);
}

static PyObject* as_tuple(const Tensors* tensors) {
  PyObject* all = PyTuple_New(tensors->count);
  for (int i = 0; all && i < tensors->count; ++i)
    PyTuple_SetItem(all, i, Py_NewRef(tensors->items[i]));
  return all;
}

// The first guard that fits. The request holds it to the end, since another thread may evict it.
static const Guard* choose(const Context* context, Request* request) {
  request->outline = make_outline(context, request);
  PyObject* young = request->outline ? PyObject_GetAttr(context->guards, str_young) : NULL;
  if (!young) return NULL;
  PyObject* guards = Py_XNewRef(PyDict_GetItemWithError(young, request->outline));
  Py_DECREF(young);
  if (!guards && !PyErr_Occurred())
    guards = PyObject_CallMethodObjArgs(context->guards, str_get, request->outline, NULL);
  request->guards = guards;
  PyObject* all = guards && guards != Py_None ? as_tuple(&request->tensors) : NULL;
  const Guard* chosen = NULL;
  for (Py_ssize_t i = 0; all && !chosen && i < Py_SIZE(guards) && !(i && PyErr_Occurred()); ++i) {
    const Guard* guard = PyCapsule_GetPointer(PyTuple_GetItem(guards, i), NULL);
    if (!guard || !equal(request->options, guard->options)) continue;
    PyObject* fits = PyObject_Call(guard->fits, all, NULL);
    if (fits == Py_True && unchanged(&guard->readings) &&
        alignment(context, &request->tensors) == guard->alignment)
      chosen = guard;
    Py_XDECREF(fits);
  }
  Py_XDECREF(all);
  return chosen;
}

// Where `allocate` gives None, the kernel makes the output.
static PyObject* run(const Guard* guard, const Request* request) {
  PyObject* operands[] = {call(&guard->allocate), request->x, request->weight, request->extras};
  PyObject* result = operands[0] ? call_with_four(&guard->kernel, operands) : NULL;
  if (!result || operands[0] == Py_None) {
    Py_XDECREF(operands[0]);
    return result;
  }
  Py_DECREF(result);
  return operands[0];
}

// The arguments are x, weight, extras and options, and perhaps out and below_op.
static int begin(Request* request, PyObject* const* args, Py_ssize_t count) {
  if (count != 4 && count != 6) return PyErr_BadArgument();
  request->x = args[0], request->weight = args[1];
  request->extras = args[2], request->options = args[3];
  request->out = count == 6 ? args[4] : Py_None;
  request->below_op = count == 6 && args[5] == Py_True;
  request->tensors.count = 0;
  request->outline = request->guards = NULL;
  return 1;
}

static PyObject* end(Request* request, PyObject* result) {
  Py_XDECREF(request->outline);
  Py_XDECREF(request->guards);
  for (int i = 0; i < request->tensors.count; ++i) Py_DECREF(request->tensors.items[i]);
  if (result) return result;
  // The path in Python will meet an error again, and knows what to do. Ctrl-C would not come twice.
  if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return NULL;
  PyErr_Clear();
  Py_RETURN_NONE;
}

// The product of a call with no `out`, if nothing is watching torch's operations.
static PyObject* hit(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  const Context* context = PyCapsule_GetPointer(self, NULL);
  Request request;
  if (!begin(&request, args, count)) return NULL;
  const Guard* guard = unchanged(&context->watchers) ? choose(context, &request) : NULL;
  return end(&request, guard ? run(guard, &request) : NULL);
}

// An operand from one of the op's lists. `outline` is None for a dense one, and else the attributes
// of a QTensor whose parts are all None.
static PyObject* from_list(const Context* context, PyObject* outline, PyObject* list) {
  if (outline == Py_None) return Py_XNewRef(PyList_GetItem(list, 0));
  PyObject *names = PyDict_GetItem(outline, str_parts), *name;
  PyObject *state = PyDict_Copy(outline), *parts = names ? PyDict_Copy(names) : NULL;
  PyObject* made = PyType_GenericAlloc((PyTypeObject*)context->qtensor, 0);
  int ok = state && parts && made && PyList_Size(list) == PyDict_Size(names);
  for (Py_ssize_t at = 0, i = 0; ok && PyDict_Next(names, &at, &name, NULL); ++i)
    ok = !PyDict_SetItem(parts, name, PyList_GetItem(list, i));
  ok = ok && !PyDict_SetItem(state, str_parts, parts) && !PyObject_GenericSetDict(made, state, NULL);
  Py_XDECREF(state);
  Py_XDECREF(parts);
  if (!ok) Py_CLEAR(made);
  return made;
}

// `hit` for the op's lists of x and the weight, extras, and (options, an outline for each list).
static PyObject* hit_lists(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  const Context* context = PyCapsule_GetPointer(self, NULL);
  if (count != 4 || PyTuple_Size(args[3]) != 3) return PyErr_BadArgument(), NULL;
  if (!PyList_Check(args[0]) || !PyList_Check(args[1])) Py_RETURN_NONE;
  PyObject* x = from_list(context, PyTuple_GetItem(args[3], 1), args[0]);
  PyObject* weight = x ? from_list(context, PyTuple_GetItem(args[3], 2), args[1]) : NULL;
  PyObject* whole[] = {x, weight, args[2], PyTuple_GetItem(args[3], 0)};
  PyObject* result = weight ? hit(self, whole, 4) : PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
  Py_XDECREF(x);
  Py_XDECREF(weight);
  return result;
}

// The plan of any call, for Python to run.
static PyObject* find(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  Request request;
  if (!begin(&request, args, count)) return NULL;
  const Guard* guard = choose(PyCapsule_GetPointer(self, NULL), &request);
  return end(&request, guard ? Py_NewRef(guard->plan) : NULL);
}

// The outline under which a call's guard belongs, and the tensors that it will be given.
static PyObject* outline(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  Request request;
  if (!begin(&request, args, count)) return NULL;
  PyObject* made = request.outline = make_outline(PyCapsule_GetPointer(self, NULL), &request);
  return end(&request, made ? Py_BuildValue("ON", made, as_tuple(&request.tensors)) : NULL);
}

// An "O&" converter, from a tuple of (call, value).
static int to_readings(PyObject* pairs, void* to) {
  Readings* readings = to;
  if (!PyTuple_Check(pairs) || Py_SIZE(pairs) > kMostReadings)
    return PyErr_Format(PyExc_TypeError, "readings are a tuple of at most %d", kMostReadings), 0;
  readings->count = (int)Py_SIZE(pairs);
  for (int i = 0; i < readings->count; ++i)
    if (!PyArg_ParseTuple(PyTuple_GetItem(pairs, i), "O&O", to_call, &readings->calls[i],
                          &readings->values[i]))
      return 0;
  return 1;
}

static void release(PyObject* capsule) {
  PyObject** given = PyCapsule_GetPointer(capsule, NULL);
  Py_DECREF(*given);
  PyMem_Free(given);
}

// A copy of a Context or a Guard.
static PyObject* encapsulate(const void* record, size_t size) {
  PyObject** copy = PyMem_Malloc(size);
  if (!copy) return PyErr_NoMemory();
  PyObject* capsule = PyCapsule_New(memcpy(copy, record, size), NULL, release);
  if (capsule)
    Py_INCREF(*copy);
  else
    PyMem_Free(copy);
  return capsule;
}

static PyObject* make_guard(PyObject* Py_UNUSED(module), PyObject* args) {
  Guard guard = {.given = args};
  if (!PyArg_ParseTuple(args, "OO&OnOO&O&", &guard.options, to_readings, &guard.readings,
                        &guard.fits, &guard.alignment, &guard.plan, to_call, &guard.allocate,
                        to_call, &guard.kernel))
    return NULL;
  return encapsulate(&guard, sizeof guard);
}

#define BOUND(name) {#name, (PyCFunction)(void (*)(void))name, METH_FASTCALL, NULL}

// Gives hit, hit_lists, find and outline, which share one context.
static PyObject* bind(PyObject* Py_UNUSED(module), PyObject* args) {
  static PyMethodDef bound[] = {BOUND(hit), BOUND(hit_lists), BOUND(find), BOUND(outline)};
  Context context = {.given = args};
  if (!PyArg_ParseTuple(args, "O&OOO!OnO&O&O&", to_readings, &context.watchers, &context.guards,
                        &context.qtensor, &PyTuple_Type, &context.later_fields, &context.is_freed,
                        &context.max_alignment, to_method, &context.numel, to_method,
                        &context.data_ptr, to_method, &context.storage_offset))
    return NULL;
  PyObject* capsule = encapsulate(&context, sizeof context);
  if (!capsule) return NULL;
  PyObject* functions = Py_BuildValue(
      "NNNN", PyCFunction_New(&bound[0], capsule), PyCFunction_New(&bound[1], capsule),
      PyCFunction_New(&bound[2], capsule), PyCFunction_New(&bound[3], capsule));
  Py_DECREF(capsule);
  return functions;
}

static PyMethodDef methods[] = {
    {"make_guard", make_guard, METH_VARARGS, NULL},
    {"bind", bind, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_fast_path",
                                 .m_methods = methods};

PyMODINIT_FUNC PyInit__fast_path(void) {
  const int named = (str_parts = PyUnicode_InternFromString("_parts")) &&
                    (str_identity = PyUnicode_InternFromString("_identity")) &&
                    (str_record = PyUnicode_InternFromString("_record")) &&
                    (str_young = PyUnicode_InternFromString("_young")) &&
                    (str_get = PyUnicode_InternFromString("get"));
  return named ? PyModuleDef_Init(&definition) : NULL;
}
