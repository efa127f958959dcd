/* Looks at, packs and unpacks long rows of Python's scalars. */

#include "loops.h"

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* As stepkeep._codec.scalars.Kinds has them. */
enum { JSON_NUMBER = 1, JSON_TEXT = 2, TAG_TEXT = 4, OTHER_SCALAR = 8, NO_SCALAR = 16 };

typedef union {
  double real;
  int64_t integer;
  uint64_t natural;
} Word;

/* Returns the number's letter, or 0 for anything that a word cannot hold exactly. */
static char to_word(PyObject* value, Word* word) {
  if (PyFloat_CheckExact(value)) {
    word->real = PyFloat_AsDouble(value);
    return 'd';
  }
  if (PyLong_CheckExact(value)) {
    int overflow = 0;
    word->integer = PyLong_AsLongLongAndOverflow(value, &overflow);
    if (overflow == 0) return 'q';
    word->natural = PyLong_AsUnsignedLongLong(value);
    if (PyErr_Occurred() == NULL) return 'Q';
    PyErr_Clear();
    return 0;
  }
  word->integer = value == Py_True;
  if (PyBool_Check(value)) return '?';
  return value == Py_None ? 'x' : 0;
}

static PyObject* from_word(char letter, Word word) {
  switch (letter) {
    case 'd':
      return PyFloat_FromDouble(word.real);
    case 'q':
      return PyLong_FromLongLong(word.integer);
    case 'Q':
      return PyLong_FromUnsignedLongLong(word.natural);
    case '?':
      return PyBool_FromLong(word.integer != 0);
    case 'x':
      return Py_BuildValue("");
    default:
      return PyErr_Format(PyExc_ValueError, "no type of number has the code %d", letter);
  }
}

static long kind_of(PyObject* value) {
  Word word;
  const char letter = to_word(value, &word);
  if (letter != 0) return letter == 'd' && !isfinite(word.real) ? OTHER_SCALAR : JSON_NUMBER;
  if (!PyUnicode_CheckExact(value)) return PyLong_CheckExact(value) ? OTHER_SCALAR : NO_SCALAR;
  const char* text = PyUnicode_AsUTF8AndSize(value, NULL);
  if (text != NULL) return text[0] == '$' ? TAG_TEXT : JSON_TEXT;
  PyErr_Clear();
  return OTHER_SCALAR;
}

PyObject* kinds_in(PyObject* Py_UNUSED(module), PyObject* values) {
  PyObject* iterator = PyObject_GetIter(values);
  if (iterator == NULL) return NULL;
  long kinds = 0;
  while ((kinds & NO_SCALAR) == 0) {
    PyObject* value = PyIter_Next(iterator);
    if (value == NULL) break;
    kinds |= kind_of(value);
    Py_DecRef(value);
  }
  Py_DecRef(iterator);
  return PyErr_Occurred() ? NULL : PyLong_FromLong(kinds);
}

/* Returns whether `iterator` has given `count` numbers. It may raise. */
static bool fill_words(PyObject* iterator, Py_ssize_t count, char* words, char* letters) {
  for (Py_ssize_t i = 0; i < count; ++i) {
    PyObject* value = PyIter_Next(iterator);
    if (value == NULL) return false;
    Word word;
    letters[i] = to_word(value, &word);
    Py_DecRef(value);
    if (letters[i] == 0) return false;
    memcpy(words + (i * sizeof word), &word, sizeof word);
  }
  return true;
}

PyObject* pack(PyObject* Py_UNUSED(module), PyObject* values) {
  const Py_ssize_t count = PyObject_Size(values);
  PyObject* iterator = count < 0 ? NULL : PyObject_GetIter(values);
  PyObject* words =
      iterator ? PyByteArray_FromStringAndSize(NULL, count * (Py_ssize_t)sizeof(Word)) : NULL;
  PyObject* letters = words ? PyByteArray_FromStringAndSize(NULL, count) : NULL;
  PyObject* answer = NULL;
  if (letters != NULL &&
      fill_words(iterator, count, PyByteArray_AsString(words), PyByteArray_AsString(letters)))
    answer = PyTuple_Pack(2, words, letters);
  Py_DecRef(iterator);
  Py_DecRef(words);
  Py_DecRef(letters);
  return answer != NULL || PyErr_Occurred() ? answer : Py_BuildValue("");
}

static PyObject* list_of_words(const Py_buffer* words, const Py_buffer* letters) {
  const Py_ssize_t size = sizeof(Word);
  const Py_ssize_t count = words->len / size;
  if (words->len % size != 0 || (letters->len != 1 && letters->len != count))
    return PyErr_Format(PyExc_ValueError, "%zd bytes are no numbers of %zd types", words->len,
                        letters->len);
  PyObject* list = PyList_New(count);
  for (Py_ssize_t i = 0; list != NULL && i < count; ++i) {
    Word word;
    memcpy(&word, (const char*)words->buf + (i * size), sizeof word);
    PyObject* value = from_word(((const char*)letters->buf)[letters->len == 1 ? 0 : i], word);
    if (value == NULL || PyList_SetItem(list, i, value) < 0) {
      Py_DecRef(list);
      return NULL;
    }
  }
  return list;
}

PyObject* unpack(PyObject* Py_UNUSED(module), PyObject* arguments) {
  Py_buffer words;
  Py_buffer letters;
  if (!PyArg_ParseTuple(arguments, "y*y*:unpack", &words, &letters)) return NULL;
  PyObject* list = list_of_words(&words, &letters);
  PyBuffer_Release(&words);
  PyBuffer_Release(&letters);
  return list;
}
