/* Carries Python's exceptions across libstepkeep: out of a callback, and into the call that led to
 * it. Python code cannot do that, because a signal's handler may raise before its `try` is entered.
 * stepkeep/_binding/catcher.pyi has the contracts. The module also has the functions of loops.h.
 *
 * The module has no state, and is not linked to the library. It counts references through
 * functions, because Python's macros suit only the version whose headers they come from. */

#include <Python.h>
#include <pthread.h>
#include <unistd.h>

#include "loops.h"
#include "stepkeep.h"

/* What `wrap` was given. The references are borrowed from the wrapper. */
typedef struct {
  PyObject* function;
  PyObject* caught;
  PyObject* refusal_type;
  __typeof__(&stepkeep_error_create) error_create;
} Callback;

static bool read_callback(PyObject* arguments, Callback* callback) {
  unsigned long address = 0;
  if (!PyArg_ParseTuple(arguments, "OO!Ok:wrap", &callback->function, &PyList_Type,
                        &callback->caught, &callback->refusal_type, &address))
    return false;
  /* NOLINTNEXTLINE(performance-no-int-to-ptr): ctypes gives an address as an integer. */
  callback->error_create = (__typeof__(callback->error_create))address;
  return true;
}

/* Clears the raised exception, and returns it with its traceback, as a new reference. */
static PyObject* take_exception(void) {
  PyObject* type = NULL;
  PyObject* exception = NULL;
  PyObject* traceback = NULL;
  PyErr_Fetch(&type, &exception, &traceback);
  PyErr_NormalizeException(&type, &exception, &traceback);
  if (traceback != NULL) PyException_SetTraceback(exception, traceback);
  Py_DecRef(type);
  Py_DecRef(traceback);
  return exception;
}

static void keep_if_first(PyObject* caught, PyObject* exception) {
  if (PyList_Size(caught) == 0 && PyList_Append(caught, exception) < 0) PyErr_Clear();
}

/* Returns `str(refusal)` and sets `code` to `refusal.code`, or raises. */
static PyObject* read_refusal(PyObject* refusal, int* code) {
  PyObject* number = PyObject_GetAttrString(refusal, "code");
  if (number == NULL) return NULL;
  const int has_code = PyArg_Parse(number, "i", code);
  Py_DecRef(number);
  return has_code ? PyObject_Str(refusal) : NULL;
}

/* The error that the library gets for `exception`. Never raises. */
static stepkeep_error* error_for(const Callback* callback, PyObject* exception) {
  int code = STEPKEEP_CALLBACK_FAILED;
  PyObject* text = NULL;
  if (PyErr_GivenExceptionMatches(exception, callback->refusal_type)) {
    text = read_refusal(exception, &code);
  } else {
    keep_if_first(callback->caught, exception);
    text = PyObject_Repr(exception);
  }
  PyObject* message = text ? PyUnicode_AsEncodedString(text, "utf-8", "backslashreplace") : NULL;
  Py_DecRef(text);
  if (message == NULL) { /* `str` and `repr` may run Python code, and so a signal's handler. */
    PyObject* second = take_exception();
    if (second != exception) {
      Py_IncRef(exception);
      PyException_SetContext(second, exception);
    }
    keep_if_first(callback->caught, second);
    Py_DecRef(second);
    return callback->error_create(STEPKEEP_CALLBACK_FAILED, "it was interrupted");
  }
  stepkeep_error* error = callback->error_create(code, PyBytes_AsString(message));
  Py_DecRef(message);
  return error;
}

/* The wrapper's body. `wrapped` is the tuple of `wrap`'s arguments. */
static PyObject* run_callback(PyObject* wrapped, PyObject* arguments) {
  Callback callback;
  if (!read_callback(wrapped, &callback)) return NULL;

  /* A signal that came while the library ran is the caller's, and does not fail this callback. */
  if (PyErr_CheckSignals() < 0) {
    PyObject* interruption = take_exception();
    keep_if_first(callback.caught, interruption);
    Py_DecRef(interruption);
  }

  PyObject* answer = PyObject_CallObject(callback.function, arguments);
  if (answer != NULL) return answer;
  PyObject* exception = take_exception();
  stepkeep_error* error = error_for(&callback, exception);
  Py_DecRef(exception);
  return PyLong_FromVoidPtr(error);
}

static PyObject* wrap(PyObject* Py_UNUSED(module), PyObject* arguments) {
  static PyMethodDef wrapper = {"callback", run_callback, METH_VARARGS, NULL};
  Callback callback;
  if (!read_callback(arguments, &callback)) return NULL;
  return PyCFunction_New(&wrapper, arguments);
}

static PyObject* call(PyObject* Py_UNUSED(module), PyObject* given) {
  PyObject* function = NULL;
  PyObject* arguments = NULL;
  PyObject* result = NULL;
  PyObject* caught = NULL;
  if (!PyArg_ParseTuple(given, "OO!O!O!:call", &function, &PyTuple_Type, &arguments, &PyList_Type,
                        &result, &PyList_Type, &caught))
    return NULL;

  PyObject* answer = PyObject_CallObject(function, arguments);
  if (answer == NULL || PyList_Append(result, answer) < 0) {
    Py_DecRef(answer);
    return NULL;
  }
  if (PyList_Size(caught) == 0) return answer;
  Py_DecRef(answer);

  PyObject* exception = PySequence_GetItem(caught, 0);
  PySequence_DelItem(caught, 0);
  /* Unlike PyErr_SetObject, this leaves the exception's context as the callback saw it. */
  PyErr_Restore(PyObject_Type(exception), exception, PyException_GetTraceback(exception));
  return NULL;
}

static void sleep_forever(void* Py_UNUSED(user)) {
  for (;;) pause();
}

/* Python ends a daemon thread that asks for the GIL during shutdown, by unwinding its stack. That
 * aborts the process once it reaches the library, so a thread that is caught out stops here. */
static stepkeep_error* check_until_shutdown(void* check) {
  if (!Py_IsInitialized()) return NULL;
  stepkeep_error* error = NULL;
  pthread_cleanup_push(sleep_forever, NULL);
  error = (__extension__(__typeof__(&check_until_shutdown)) check)(NULL);
  pthread_cleanup_pop(0);
  return error;
}

static PyObject* address_of_check(PyObject* Py_UNUSED(module), PyObject* Py_UNUSED(arguments)) {
  return PyLong_FromUnsignedLong((unsigned long)&check_until_shutdown);
}

/* NOLINTNEXTLINE(misc-use-internal-linkage): Python looks it up by name. */
PyMODINIT_FUNC PyInit_catcher(void) {
  static PyMethodDef functions[] = {
      {"wrap", wrap, METH_VARARGS, NULL},
      {"call", call, METH_VARARGS, NULL},
      {"check_until_shutdown", address_of_check, METH_NOARGS, NULL},
      {"add_tensors", add_tensors, METH_VARARGS, NULL},
      {"outline", outline, METH_VARARGS, NULL},
      {"sample", sample, METH_VARARGS, NULL},
      {"kinds_in", kinds_in, METH_O, NULL},
      {"pack", pack, METH_O, NULL},
      {"unpack", unpack, METH_VARARGS, NULL},
      {NULL, NULL, 0, NULL},
  };
  static PyModuleDef_Slot slots[] = {
#ifdef Py_GIL_DISABLED /* It reaches shared containers only through calls that lock them. */
      {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
      {0, NULL},
  };
  static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "catcher", .m_methods = functions,
                               .m_slots = slots};
  return PyModuleDef_Init(&module);
}
