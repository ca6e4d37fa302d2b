/* Quicker ways to do what plain.py and images.py do on the training thread. They are optional. */
#define PY_SSIZE_T_CLEAN
#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>
#include <numpy/arrayscalars.h>

#define MOST_DEPTH 8 /* which also ends a value that contains itself */
#define STRIDE 64    /* words that are compared at once */
#define FEW_PLACES 2048

/* The functions that copy return a new reference, or NULL: with no exception, that leaves the value to Python. */
static PyObject *copy(PyObject *value, PyObject *immutable, int depth);

static PyObject *copy_array(PyArrayObject *array) {
    int type = PyArray_TYPE(array);
    if (!(type <= NPY_DOUBLE || type == NPY_HALF) || !PyArray_ISNOTSWAPPED(array)) return NULL;
    if (!PyArray_IS_C_CONTIGUOUS(array)) return PyArray_NewCopy(array, NPY_CORDER);
    PyObject *made = PyArray_SimpleNew(PyArray_NDIM(array), PyArray_DIMS(array), type);
    if (made) memcpy(PyArray_DATA((PyArrayObject *)made), PyArray_DATA(array), PyArray_NBYTES(array));
    return made;
}

/* These two mend a shallow copy, which nothing else can change meanwhile. */

static PyObject *copy_dict(PyObject *dict, PyObject *immutable, int depth) {
    PyObject *made = PyDict_Copy(dict), *key, *item;
    for (Py_ssize_t at = 0; made && PyDict_Next(made, &at, &key, &item);) {
        PyObject *own = PyUnicode_CheckExact(key) || PyLong_CheckExact(key) ? copy(item, immutable, depth) : NULL;
        if (!own || (own != item && PyDict_SetItem(made, key, own) < 0)) Py_CLEAR(made);
        Py_XDECREF(own);
    }
    return made;
}

static PyObject *copy_items(PyObject *items, PyObject *immutable, int depth) {
    PyObject *made = PySequence_List(items);
    for (Py_ssize_t at = 0; made && at < PyList_GET_SIZE(made); at++) {
        PyObject *own = copy(PyList_GET_ITEM(made, at), immutable, depth);
        if (!own || PyList_SetItem(made, at, own) < 0) Py_CLEAR(made);
    }
    if (made && PyTuple_CheckExact(items)) Py_SETREF(made, PyList_AsTuple(made));
    return made;
}

static PyObject *copy(PyObject *value, PyObject *immutable, int depth) {
    if (PyLong_CheckExact(value) || PyFloat_CheckExact(value) || PyBool_Check(value)) return Py_NewRef(value);
    if (PyArray_CheckExact(value)) return copy_array((PyArrayObject *)value);
    if (depth < MOST_DEPTH && PyDict_CheckExact(value)) return copy_dict(value, immutable, depth + 1);
    if (depth < MOST_DEPTH && (PyList_CheckExact(value) || PyTuple_CheckExact(value)))
        return copy_items(value, immutable, depth + 1);
    return PySet_Contains(immutable, (PyObject *)Py_TYPE(value)) > 0 ? Py_NewRef(value) : NULL;
}

static PyObject *or_none(PyObject *made) {
    if (made || (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception))) return made;
    PyErr_Clear(); /* Python meets the same trouble, and says what it is */
    Py_RETURN_NONE;
}

/* quick_copy(immutable_types, value): what `plain` gives, or None unless it is made of those types, arrays of numbers,
 * lists, tuples, and dicts whose keys are texts or whole numbers. */
static PyObject *quick_copy(PyObject *module, PyObject *const *given, Py_ssize_t count) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "quick_copy takes 2 arguments");
    return or_none(copy(given[1], given[0], 0));
}

static int is_given(PyObject *value) { return value != Py_None; }

static int is_float(PyObject *value) { return PyFloat_CheckExact(value) || Py_TYPE(value) == &PyDoubleArrType_Type; }

static int is_false(PyObject *flag) { return flag == Py_False || flag == PyArrayScalar_False; }

static int is_empty(PyObject *info) { return info == Py_None || (PyDict_CheckExact(info) && !PyDict_GET_SIZE(info)); }

/* Whether it is a dict whose values all pass `test`. A subclass will do if it reads as a dict does, like defaultdict. */
static int holds(PyObject *dict, int (*test)(PyObject *)) {
    if (!PyDict_Check(dict) || Py_TYPE(dict)->tp_iter != PyDict_Type.tp_iter) return 0;
    if (Py_TYPE(dict)->tp_as_mapping->mp_subscript != PyDict_Type.tp_as_mapping->mp_subscript) return 0;
    PyObject *value;
    for (Py_ssize_t at = 0; PyDict_Next(dict, &at, NULL, &value);)
        if (!test(value)) return 0;
    return 1;
}

/* quick_agent_step(immutable_types, action, obs, reward, terminated, truncated, info): as plain.py describes it. */
static PyObject *quick_agent_step(PyObject *module, PyObject *const *given, Py_ssize_t count) {
    if (count != 7) return PyErr_Format(PyExc_TypeError, "quick_agent_step takes 7 arguments");
    int (*tests[])(PyObject *) = {is_given, is_given, is_float, is_false, is_false, is_empty};
    for (int at = 0; at < 6; at++)
        if (!holds(given[1 + at], tests[at]) && !(at >= 3 && tests[at](given[1 + at]))) Py_RETURN_NONE;
    PyObject *copies = PyTuple_New(3);
    for (int at = 0; copies && at < 3; at++) {
        PyObject *made = copy_dict(given[1 + at], given[0], 1);
        if (!made || PyTuple_SetItem(copies, at, made) < 0) Py_CLEAR(copies);
    }
    return or_none(copies);
}

static uint64_t word_at(const char *bytes, npy_intp place) {
    uint64_t word;
    memcpy(&word, bytes + place * sizeof(word), sizeof(word)); /* an image need not be aligned */
    return word;
}

/* Returns how many places it found, or -1 if there are more than `most`. */
static npy_intp find_changes(const char *image, const uint64_t *shown, npy_intp words, npy_intp *places, npy_intp most) {
    npy_intp found = 0;
    for (npy_intp start = 0; start < words; start += STRIDE) {
        npy_intp stop = Py_MIN(start + STRIDE, words);
        if (!memcmp(image + start * sizeof(uint64_t), shown + start, (stop - start) * sizeof(uint64_t))) continue;
        for (npy_intp place = start; place < stop; place++) {
            if (word_at(image, place) == shown[place]) continue;
            if (found == most) return -1;
            places[found++] = place;
        }
    }
    return found;
}

/* catch_up(shown, image, most): as `_catch_up` in images.py. */
static PyObject *catch_up(PyObject *module, PyObject *const *given, Py_ssize_t count) {
    if (count != 3 || !PyArray_Check(given[0]) || !PyArray_Check(given[1]))
        return PyErr_Format(PyExc_TypeError, "catch_up takes two arrays and a number");
    PyArrayObject *held = (PyArrayObject *)given[0], *image = (PyArrayObject *)given[1];
    npy_intp most = PyLong_AsSsize_t(given[2]);
    if (most < 0 || PyArray_TYPE(held) != NPY_UINT64 || !PyArray_ISCARRAY(held) ||
        PyArray_NBYTES(held) != PyArray_NBYTES(image))
        return PyErr_Format(PyExc_ValueError, "catch_up needs as many words as the image has");
    if (!(image = PyArray_GETCONTIGUOUS(image))) return NULL;

    PyObject *places = NULL, *words = NULL, *result = NULL;
    uint64_t *shown = PyArray_DATA(held);
    npy_intp few[FEW_PLACES], *found = most <= FEW_PLACES ? few : PyMem_New(npy_intp, most), size;
    if (!found) {
        PyErr_NoMemory();
    } else if ((size = find_changes(PyArray_DATA(image), shown, PyArray_SIZE(held), found, most)) < 0) {
        result = Py_NewRef(Py_None);
    } else if ((places = PyBytes_FromStringAndSize((char *)found, size * sizeof(npy_intp))) &&
               (words = PyBytes_FromStringAndSize(NULL, size * sizeof(uint64_t)))) {
        for (npy_intp at = 0; at < size; at++) {
            shown[found[at]] = word_at(PyArray_DATA(image), found[at]);
            memcpy(PyBytes_AS_STRING(words) + at * sizeof(uint64_t), shown + found[at], sizeof(uint64_t));
        }
        result = PyTuple_Pack(2, places, words);
    }
    if (found != few) PyMem_Free(found);
    Py_XDECREF(places);
    Py_XDECREF(words);
    Py_DECREF(image);
    return result;
}

#define FAST(function) {#function, (PyCFunction)(void (*)(void))function, METH_FASTCALL}
static PyMethodDef functions[] = {FAST(quick_copy), FAST(quick_agent_step), FAST(catch_up), {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_copies", NULL, -1, functions};

PyMODINIT_FUNC PyInit__copies(void) {
    import_array();
    return PyModule_Create(&definition);
}
