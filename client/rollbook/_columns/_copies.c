/* Quicker ways to do what plain.py, images.py and agent_copies.py do on the training thread. They are optional. */
#define PY_SSIZE_T_CLEAN
#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>
#include <numpy/arrayscalars.h>

#define MOST_DEPTH 8 /* which also ends a value that contains itself */
#define STRIDE 64    /* words that are compared at once */
#define FEW_PLACES 2048
#define LEAST_SPARSE_ELEMENTS 128 /* as in sparse.py */
#define MOST_SPARSE_BYTES 16383   /* a larger array may well be an image, which is better sent as its changes */
#define SAMPLES 16

typedef struct {
    PyObject *immutable; /* the set of types that need no copy */
    PyTypeObject *sparse; /* `SparseValue`, or NULL if arrays stay arrays */
} Rules;

/* The functions that copy return a new reference, or NULL: with no exception, that leaves the value to Python. */
static PyObject *copy(PyObject *value, Rules rules, int depth);

/* Sets a flag of 0 or 1 for each of `count` elements, in a loop that compilers vectorise. */
#define FLAG_KEPT(type)                                                                                               \
    for (npy_intp at = 0; at < count; at++) {                                                                         \
        type element;                                                                                                 \
        memcpy(&element, from + at * sizeof(type), sizeof(type));                                                     \
        flags[at] = element != 0;                                                                                     \
    }

static inline void flag_kept(const char *restrict from, npy_intp count, int width, uint8_t *restrict flags) {
    if (width == 1) FLAG_KEPT(uint8_t)
    if (width == 2) FLAG_KEPT(uint16_t)
    if (width == 4) FLAG_KEPT(uint32_t)
    if (width == 8) FLAG_KEPT(uint64_t)
}

/* Returns the bytes that it has kept, or -1 if most of some samples are not zero. It is inlined for each `width`. */
static inline Py_ssize_t pack(const char *from, npy_intp elements, const int width, uint64_t *bits, char *kept) {
    char *to = kept;
    int filled = 0;
    for (npy_intp sample = 0; sample < SAMPLES; sample++)
        filled += !!memcmp(from + (sample * elements / SAMPLES + sample % 7) * width, &(uint64_t){0}, width);
    if (filled > SAMPLES / 2) return -1;
    for (npy_intp left = elements; left > 0; left -= 64, from += 64 * width) {
        uint64_t flags[8] = {0}, set = 0;
        if (left >= 64) flag_kept(from, 64, width, (uint8_t *)flags);
        else flag_kept(from, left, width, (uint8_t *)flags);
        for (int at = 0; at < 8; at++) set |= flags[at] * 0x0102040810204080 >> 56 << 8 * at; /* eight flags as bits */
        for (*bits++ = set; set; set &= set - 1, to += width) memcpy(to, from + __builtin_ctzll(set) * width, width);
    }
    return to - kept;
}

/* Of a contiguous array of numbers. NULL also if too few of them are zeros. */
static PyObject *sparse_value(PyArrayObject *array, PyTypeObject *type) {
    npy_intp elements = PyArray_SIZE(array), bytes = PyArray_NBYTES(array), form[1 + MOST_DEPTH];
    int axes = PyArray_NDIM(array), width = PyArray_ITEMSIZE(array);
    if (elements < LEAST_SPARSE_ELEMENTS || bytes > MOST_SPARSE_BYTES || axes > MOST_DEPTH || PyArray_ISBOOL(array))
        return NULL;
    uint64_t bits[MOST_SPARSE_BYTES / 64 + 1];
    char kept[MOST_SPARSE_BYTES], *from = PyArray_DATA(array);
    Py_ssize_t size = width == 1   ? pack(from, elements, 1, bits, kept)
                      : width == 2 ? pack(from, elements, 2, bits, kept)
                      : width == 4 ? pack(from, elements, 4, bits, kept)
                                   : pack(from, elements, 8, bits, kept);
    if (size < 0 || size > bytes / 2) return NULL;
    form[0] = PyArray_DESCR(array)->type;
    memcpy(form + 1, PyArray_DIMS(array), axes * sizeof(npy_intp));
    const char *parts[] = {(char *)form, (char *)bits, kept};
    Py_ssize_t sizes[] = {(1 + axes) * sizeof(npy_intp), (elements + 7) / 8, size};
    PyObject *made = type->tp_alloc(type, 3);
    if (made) PyObject_GC_UnTrack(made); /* it holds only bytes */
    for (int at = 0; made && at < 3; at++) {
        PyObject *part = PyBytes_FromStringAndSize(parts[at], sizes[at]);
        if (part) PyTuple_SET_ITEM(made, at, part);
        else Py_CLEAR(made);
    }
    return made;
}

static PyObject *copy_array(PyArrayObject *array, PyTypeObject *sparse) {
    int type = PyArray_TYPE(array);
    if (!(type <= NPY_DOUBLE || type == NPY_HALF) || !PyArray_ISNOTSWAPPED(array)) return NULL;
    if (!PyArray_IS_C_CONTIGUOUS(array)) return PyArray_NewCopy(array, NPY_CORDER);
    PyObject *made = sparse ? sparse_value(array, sparse) : NULL;
    if (made || PyErr_Occurred()) return made;
    made = PyArray_SimpleNew(PyArray_NDIM(array), PyArray_DIMS(array), type);
    if (made) memcpy(PyArray_DATA((PyArrayObject *)made), PyArray_DATA(array), PyArray_NBYTES(array));
    return made;
}

/* These two mend a shallow copy, which nothing else can change meanwhile. */

static PyObject *copy_dict(PyObject *dict, Rules rules, int depth) {
    PyObject *made = PyDict_Copy(dict), *key, *item;
    for (Py_ssize_t at = 0; made && PyDict_Next(made, &at, &key, &item);) {
        PyObject *own = PyUnicode_CheckExact(key) || PyLong_CheckExact(key) ? copy(item, rules, depth) : NULL;
        if (!own || (own != item && PyDict_SetItem(made, key, own) < 0)) Py_CLEAR(made);
        Py_XDECREF(own);
    }
    return made;
}

static PyObject *copy_items(PyObject *items, PyObject *immutable, int depth) {
    PyObject *made = PySequence_List(items);
    for (Py_ssize_t at = 0; made && at < PyList_GET_SIZE(made); at++) {
        PyObject *own = copy(PyList_GET_ITEM(made, at), (Rules){immutable}, depth);
        if (!own || PyList_SetItem(made, at, own) < 0) Py_CLEAR(made);
    }
    if (made && PyTuple_CheckExact(items)) Py_SETREF(made, PyList_AsTuple(made));
    return made;
}

static PyObject *copy(PyObject *value, Rules rules, int depth) {
    if (PyLong_CheckExact(value) || PyFloat_CheckExact(value) || PyBool_Check(value)) return Py_NewRef(value);
    if (PyArray_CheckExact(value)) return copy_array((PyArrayObject *)value, rules.sparse);
    if (depth < MOST_DEPTH && PyDict_CheckExact(value)) return copy_dict(value, rules, depth + 1);
    if (depth < MOST_DEPTH && (PyList_CheckExact(value) || PyTuple_CheckExact(value)))
        return copy_items(value, rules.immutable, depth + 1);
    return PySet_Contains(rules.immutable, (PyObject *)Py_TYPE(value)) > 0 ? Py_NewRef(value) : NULL;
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
    return or_none(copy(given[1], (Rules){given[0]}, 0));
}

/* quick_obs(immutable_types, SparseValue, obs): as agent_copies.py describes it. */
static PyObject *quick_obs(PyObject *module, PyObject *const *given, Py_ssize_t count) {
    if (count != 3) return PyErr_Format(PyExc_TypeError, "quick_obs takes 3 arguments");
    return or_none(copy(given[2], (Rules){given[0], (PyTypeObject *)given[1]}, 0));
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

/* quick_agent_step(immutable_types, SparseValue, action, obs, reward, terminated, truncated, info): as `_agent_step`
 * in agent_copies.py. */
static PyObject *quick_agent_step(PyObject *module, PyObject *const *given, Py_ssize_t count) {
    if (count != 8) return PyErr_Format(PyExc_TypeError, "quick_agent_step takes 8 arguments");
    int (*tests[])(PyObject *) = {is_given, is_given, is_float, is_false, is_false, is_empty};
    for (int at = 0; at < 6; at++)
        if (!holds(given[2 + at], tests[at]) && !(at >= 3 && tests[at](given[2 + at]))) Py_RETURN_NONE;
    PyObject *copies = PyTuple_New(3);
    for (int at = 0; copies && at < 3; at++) {
        PyObject *made = copy_dict(given[2 + at], (Rules){given[0], at == 1 ? (PyTypeObject *)given[1] : NULL}, 1);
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
static PyMethodDef functions[] = {FAST(quick_copy), FAST(quick_obs), FAST(quick_agent_step), FAST(catch_up), {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_copies", NULL, -1, functions};

PyMODINIT_FUNC PyInit__copies(void) {
    import_array();
    return PyModule_Create(&definition);
}
