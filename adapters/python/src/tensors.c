/* Reads torch's plain tensors through DLPack's exchange table, which costs no call of Python's. */

#include "loops.h"

#include <string.h>

#include "stepkeep.h"

/* The start of `DLPackExchangeAPI` in DLPack 1.x, which older copies of its header lack. */
typedef struct {
  uint32_t major_version;
  uint32_t minor_version;
  void* earlier_table;
  void* owning_functions[3];
  int (*view)(void* tensor, DLTensor* out);
} ExchangeTable;

/* A stepkeep._codec.exchange.Exchange. The references are borrowed from it. */
typedef struct {
  const ExchangeTable* table; /* NULL if there is none of a known version. */
  PyObject* tensor_type;
  PyObject* parameter_type;
  PyObject* dtypes;
  PyObject* dtype;
  PyObject* is_neg;
  PyObject* requires_grad;
  PyObject* is_leaf;
} Exchange;

/* A converter for PyArg_ParseTuple. */
static int read_exchange(PyObject* given, void* out) {
  Exchange* torch = out;
  PyObject* capsule = NULL;
  if (!PyArg_UnpackTuple(given, "Exchange", 8, 8, &capsule, &torch->tensor_type,
                         &torch->parameter_type, &torch->dtypes, &torch->dtype, &torch->is_neg,
                         &torch->requires_grad, &torch->is_leaf))
    return 0;
  const char* name = "dlpack_exchange_api";
  const ExchangeTable* table =
      PyCapsule_IsValid(capsule, name) ? PyCapsule_GetPointer(capsule, name) : NULL;
  torch->table = table != NULL && table->major_version == 1 && table->view != NULL ? table : NULL;
  return 1;
}

static bool has_plain_type(const Exchange* torch, PyObject* value) {
  const PyObject* type = (PyObject*)Py_TYPE(value);
  return torch->table != NULL && (type == torch->tensor_type || type == torch->parameter_type);
}

/* False for a tensor without strided memory. The view is valid until Python code runs. */
static bool view_of(const Exchange* torch, PyObject* tensor, DLTensor* view) {
  if (torch->table->view(tensor, view) == 0) return true;
  PyErr_Clear();
  return false;
}

/* Takes over the reference to `answer`. Returns -1 if that is NULL. */
static int truth_of(PyObject* answer) {
  const int truth = answer != NULL ? PyObject_IsTrue(answer) : -1;
  Py_DecRef(answer);
  return truth;
}

/* As `view_of`, for a tensor whose memory holds its very values, which torch neither negates nor
 * conjugates as it reads them. Returns -1 if it raises. */
static int values_of(const Exchange* torch, PyObject* value, DLTensor* view) {
  if (!has_plain_type(torch, value)) return 0;
  const int is_neg = truth_of(PyObject_CallMethodObjArgs(value, torch->is_neg, NULL));
  if (is_neg != 0) return is_neg < 0 ? -1 : 0;
  return view_of(torch, value, view) && view->dtype.code != kDLComplex;
}

/* ---- add_tensors ----------------------------------------------------------------------------- */

static bool is_row_major(const DLTensor* view) {
  int64_t stride = 1;
  for (int axis = view->ndim - 1; view->strides != NULL && axis >= 0; --axis) {
    if (view->shape[axis] != 1 && view->strides[axis] != stride) return false;
    stride *= view->shape[axis];
  }
  return true;
}

typedef struct {
  Exchange torch;
  __typeof__(&stepkeep_state_add) add;
  stepkeep_state* state;
  PyObject* stream_of;
  PyObject* defer;
  stepkeep_error* error;
} Adder;

/* DLPack gives some of torch's narrow integers the code of a wider one. */
static int has_known_dtype(const Exchange* torch, PyObject* tensor, DLDataType type) {
  if (type.code == kDLFloat || type.code == kDLBfloat) return 1;
  PyObject* dtype = PyObject_GetAttr(tensor, torch->dtype);
  const int is_known = dtype != NULL ? PySequence_Contains(torch->dtypes, dtype) : -1;
  Py_DecRef(dtype);
  return is_known;
}

static int set_stream(const Adder* adder, stepkeep_tensor* described) {
  const DLDevice device = described->view.device;
  if (device.device_type == kDLCPU) return 1;
  if (device.device_type != kDLCUDA) return 0;
  PyObject* stream = PyObject_CallFunction(adder->stream_of, "i", device.device_id);
  const bool has_stream = stream != NULL && stream != Py_None;
  if (has_stream) described->stream = PyLong_AsVoidPtr(stream);
  Py_DecRef(stream);
  return PyErr_Occurred() ? -1 : has_stream;
}

static int set_owner(const Adder* adder, PyObject* tensor, stepkeep_tensor* described) {
  if (adder->defer == Py_None) return 1;
  unsigned long owner = 0;
  unsigned long release = 0;
  unsigned long has_changed = 0;
  PyObject* answer = PyObject_CallFunction(adder->defer, "Oi", tensor, described->role);
  const bool is_read = answer && PyArg_ParseTuple(answer, "kkk", &owner, &release, &has_changed);
  Py_DecRef(answer);
  /* NOLINTBEGIN(performance-no-int-to-ptr): ctypes gives an address as an integer. */
  described->owner = (void*)owner;
  described->release = (__typeof__(described->release))release;
  described->has_changed = (__typeof__(described->has_changed))has_changed;
  /* NOLINTEND(performance-no-int-to-ptr) */
  return is_read ? 1 : -1;
}

/* Returns 1 if the library has been given the tensor, 0 if it is left to Python, and -1 if that
 * has raised. */
static int add_tensor(Adder* adder, PyObject* name, PyObject* tensor, PyObject* role) {
  Py_ssize_t length = 0;
  stepkeep_tensor described;
  memset(&described, 0, sizeof described);
  described.struct_size = sizeof described;
  described.role = (int32_t)PyLong_AsLong(role);
  described.name = PyUnicode_AsUTF8AndSize(name, &length);
  if (described.name == NULL || strlen(described.name) != (size_t)length) {
    PyErr_Clear();
    return 0;
  }
  int status = values_of(&adder->torch, tensor, &described.view);
  if (status > 0) status = has_known_dtype(&adder->torch, tensor, described.view.dtype);
  if (status > 0) status = set_stream(adder, &described);
  if (status > 0) status = set_owner(adder, tensor, &described);
  if (status <= 0) return status;
  const bool has_run_python =
      adder->defer != Py_None || described.view.device.device_type != kDLCPU;
  if (has_run_python && adder->torch.table->view(tensor, &described.view) != 0) return -1;
  if (is_row_major(&described.view)) described.view.strides = NULL;
  adder->error = adder->add(adder->state, &described);
  return 1;
}

PyObject* add_tensors(PyObject* Py_UNUSED(module), PyObject* arguments) {
  Adder adder = {.error = NULL};
  unsigned long add = 0;
  unsigned long state = 0;
  PyObject* names = NULL;
  PyObject* tensors = NULL;
  PyObject* roles = NULL;
  PyObject* add_other = NULL;
  if (!PyArg_ParseTuple(arguments, "O&kkO!O!O!OOO:add_tensors", read_exchange, &adder.torch, &add,
                        &state, &PyTuple_Type, &names, &PyTuple_Type, &tensors, &PyTuple_Type,
                        &roles, &adder.stream_of, &adder.defer, &add_other))
    return NULL;
  /* NOLINTBEGIN(performance-no-int-to-ptr): ctypes gives an address as an integer. */
  adder.add = (__typeof__(adder.add))add;
  adder.state = (stepkeep_state*)state;
  /* NOLINTEND(performance-no-int-to-ptr) */

  for (Py_ssize_t i = 0; i < PyTuple_Size(names) && adder.error == NULL; ++i) {
    PyObject* name = PyTuple_GetItem(names, i);
    PyObject* tensor = PyTuple_GetItem(tensors, i);
    PyObject* role = PyTuple_GetItem(roles, i);
    if (tensor == NULL || role == NULL) return NULL;
    if (add_tensor(&adder, name, tensor, role) == 0)
      Py_DecRef(PyObject_CallFunctionObjArgs(add_other, name, tensor, role, NULL));
    if (PyErr_Occurred()) return NULL;
  }
  return PyLong_FromVoidPtr(adder.error);
}

/* ---- outline --------------------------------------------------------------------------------- */

enum { DEEPEST_OUTLINE = 16 };

typedef struct {
  Exchange torch;
  PyObject* ordered_dict;
  PyObject* keys;
  PyObject* tensors;
  PyObject* others;
  int64_t* words; /* Each value's kind, and what else tells it from another of that kind. */
  size_t size;
  size_t capacity;
} Outline;

typedef enum { OTHER, TENSOR, DICT, ORDERED_DICT, LIST, TUPLE } Kind;

/* Every function below returns false if it raises, or meets the limit of depth. */

static bool put_words(Outline* out, const int64_t* words, size_t count) {
  if (out->size + count > out->capacity) {
    const size_t capacity = (2 * (out->size + count)) + 1024;
    int64_t* larger = PyMem_Realloc(out->words, capacity * sizeof *larger);
    if (larger == NULL) return PyErr_NoMemory() != NULL;
    out->words = larger;
    out->capacity = capacity;
  }
  for (size_t i = 0; i < count; ++i) out->words[out->size++] = words[i];
  return true;
}

static Kind kind_in_outline(const Outline* out, PyObject* value) {
  if (has_plain_type(&out->torch, value)) return TENSOR;
  if (PyDict_CheckExact(value)) return DICT;
  if ((PyObject*)Py_TYPE(value) == out->ordered_dict) return ORDERED_DICT;
  if (PyList_CheckExact(value)) return LIST;
  return PyTuple_CheckExact(value) ? TUPLE : OTHER;
}

static bool outline_tensor(Outline* out, PyObject* tensor) {
  int is_parameter = truth_of(PyObject_GetAttr(tensor, out->torch.requires_grad));
  if (is_parameter > 0) is_parameter = truth_of(PyObject_GetAttr(tensor, out->torch.is_leaf));
  DLTensor view;
  if (is_parameter < 0) return false;
  if (!view_of(&out->torch, tensor, &view)) return true;
  const int64_t words[] = {TENSOR | (is_parameter << 8) | (view.device.device_type << 16),
                           view.dtype.code | (view.dtype.bits << 8) | (view.ndim << 16)};
  return put_words(out, words, 2) && put_words(out, view.shape, view.ndim) &&
         PyList_Append(out->tensors, tensor) == 0;
}

/* Whether it has a member that is or may hold a tensor. It may raise. */
static bool may_hold_tensors(const Outline* out, PyObject* members) {
  PyObject* iterator = PyObject_GetIter(members);
  bool may_hold = false;
  while (iterator != NULL && !may_hold) {
    PyObject* member = PyIter_Next(iterator);
    if (member == NULL) break;
    may_hold = kind_in_outline(out, member) != OTHER;
    Py_DecRef(member);
  }
  Py_DecRef(iterator);
  return may_hold;
}

/* Keys of other types may be equal, as 1 and 1.0 are, and yet be stored differently. */
static bool are_simple_keys(PyObject* keys) {
  for (Py_ssize_t i = 0; i < PyList_Size(keys); ++i) {
    PyObject* key = PyList_GetItem(keys, i);
    if (!PyUnicode_CheckExact(key) && !PyLong_CheckExact(key)) return false;
  }
  return true;
}

static bool outline_value(Outline* out, PyObject* value, int depth);

static bool outline_container(Outline* out, PyObject* container, Kind kind, int depth) {
  const bool has_keys = kind == DICT || kind == ORDERED_DICT;
  if (!has_keys && !may_hold_tensors(out, container)) return PyErr_Occurred() == NULL;
  /* They are copies, which no other thread can change. */
  PyObject* members = has_keys ? PyMapping_Values(container) : PySequence_List(container);
  PyObject* keys = NULL;
  bool is_wanted = members != NULL;
  if (is_wanted && has_keys) {
    keys = may_hold_tensors(out, members) ? PyMapping_Keys(container) : NULL;
    is_wanted = keys != NULL && are_simple_keys(keys) && PyList_Append(out->keys, keys) == 0;
  }
  bool is_fine = PyErr_Occurred() == NULL;
  if (is_wanted) {
    const int64_t words[] = {kind, PyList_Size(members)};
    is_fine = put_words(out, words, 2);
    for (Py_ssize_t i = 0; is_fine && i < words[1]; ++i)
      is_fine = outline_value(out, PyList_GetItem(members, i), depth + 1);
  }
  Py_DecRef(members);
  Py_DecRef(keys);
  return is_fine;
}

static bool truncate_list(PyObject* list, Py_ssize_t length) {
  return PyList_Size(list) == length || PyList_SetSlice(list, length, PY_SSIZE_T_MAX, NULL) == 0;
}

static bool outline_value(Outline* out, PyObject* value, int depth) {
  const size_t words = out->size;
  const Py_ssize_t keys = PyList_Size(out->keys);
  const Py_ssize_t tensors = PyList_Size(out->tensors);
  const Py_ssize_t others = PyList_Size(out->others);
  const Kind kind = kind_in_outline(out, value);
  if (depth > DEEPEST_OUTLINE) return false;
  if (kind == TENSOR && !outline_tensor(out, value)) return false;
  if (kind > TENSOR && !outline_container(out, value, kind, depth)) return false;
  if (PyList_Size(out->tensors) > tensors) return true;

  const int64_t other = OTHER;
  out->size = words;
  return truncate_list(out->keys, keys) && truncate_list(out->others, others) &&
         put_words(out, &other, 1) && PyList_Append(out->others, value) == 0;
}

PyObject* outline(PyObject* Py_UNUSED(module), PyObject* arguments) {
  Outline out = {.words = NULL};
  PyObject* value = NULL;
  if (!PyArg_ParseTuple(arguments, "O&OO:outline", read_exchange, &out.torch, &out.ordered_dict,
                        &value))
    return NULL;
  out.keys = PyList_New(0);
  out.tensors = PyList_New(0);
  out.others = PyList_New(0);
  PyObject* answer = NULL;
  if (out.keys && out.tensors && out.others && outline_value(&out, value, 0)) {
    PyObject* words =
        PyBytes_FromStringAndSize((char*)out.words, (Py_ssize_t)(out.size * sizeof *out.words));
    answer = Py_BuildValue("(NO)OO", words, out.keys, out.tensors, out.others);
  }
  PyMem_Free(out.words);
  Py_DecRef(out.keys);
  Py_DecRef(out.tensors);
  Py_DecRef(out.others);
  return answer != NULL || PyErr_Occurred() ? answer : Py_BuildValue("");
}

/* ---- sample ---------------------------------------------------------------------------------- */

static int64_t step_along(int64_t length, int64_t per_axis) {
  return length < 2 * per_axis ? 1 : length / per_axis;
}

/* Returns the end of what it has written. */
static char* copy_sample(const DLTensor* view, int axis, int64_t per_axis, const char* from,
                         char* out) {
  const int64_t element = view->dtype.bits * view->dtype.lanes / 8;
  if (axis == view->ndim) return (char*)memcpy(out, from, element) + element;
  const int64_t step = step_along(view->shape[axis], per_axis);
  if (axis == view->ndim - 1 && step == 1 && view->strides[axis] == 1)
    return (char*)memcpy(out, from, view->shape[axis] * element) + (view->shape[axis] * element);
  for (int64_t i = 0; i < view->shape[axis]; i += step)
    out = copy_sample(view, axis + 1, per_axis, from + (i * view->strides[axis] * element), out);
  return out;
}

PyObject* sample(PyObject* Py_UNUSED(module), PyObject* arguments) {
  Exchange torch;
  PyObject* tensor = NULL;
  int per_axis = 0;
  if (!PyArg_ParseTuple(arguments, "O&Oi:sample", read_exchange, &torch, &tensor, &per_axis))
    return NULL;
  DLTensor view;
  const int status = values_of(&torch, tensor, &view);
  if (status < 0) return NULL;
  if (status == 0 || view.device.device_type != kDLCPU || view.data == NULL ||
      (view.ndim > 0 && view.strides == NULL))
    return Py_BuildValue("");

  int64_t size = view.dtype.bits * view.dtype.lanes / 8;
  for (int axis = 0; axis < view.ndim; ++axis) {
    const int64_t step = step_along(view.shape[axis], per_axis);
    size *= (view.shape[axis] + step - 1) / step;
  }
  PyObject* bytes = PyBytes_FromStringAndSize(NULL, size);
  if (bytes != NULL && size > 0)
    copy_sample(&view, 0, per_axis, (char*)view.data + view.byte_offset, PyBytes_AsString(bytes));
  return bytes;
}
