/* Writes a single recorder's usual calls as rows of bytes. It is optional, and pad.py gives its contract.
 *
 * It keeps no state of its own. Nothing here lets go of the GIL, so each function is atomic to the sealing thread.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <time.h>

#define TAPE_WIDTH 9

/* What comes before the observation in a row: `_HEAD` in pad.py. */
typedef struct {
    int64_t action, clock;
    double reward, time;
    uint32_t calls_before;
    uint8_t is_step, terminated, truncated, unused;
} Head;

/* The items of `Shortcut` in pad.py. */
enum { PAD, LATEST, TAPE, CLOCK, TICK, DTYPE, SHAPE };

#define NAMES(X) X(_stream) X(_last) X(shortcut) X(room) X(value) X(dtype)
#define DECLARE(name) static PyObject *the_##name;
NAMES(DECLARE)
static PyTypeObject *ndarray, *int64, *float64, *bool_;

/* Reads a whole number that fits in 64 bits. A failure here only means that the call is not a usual one. */
static int read_number(PyObject *owner, PyObject *name, int64_t *number) {
    PyObject *found = PyObject_GetAttr(owner, name);
    *number = found ? PyLong_AsLongLong(found) : -1;
    Py_XDECREF(found);
    return *number != -1 || !PyErr_Occurred();
}

static int write_number(PyObject *owner, PyObject *name, int64_t number) {
    PyObject *made = PyLong_FromLongLong(number);
    int written = made && PyObject_SetAttr(owner, name, made) == 0;
    Py_XDECREF(made);
    return written;
}

static int has_dtype(PyObject *obs, PyObject *wanted) {
    PyObject *dtype = PyObject_GetAttr(obs, the_dtype);
    Py_XDECREF(dtype); /* the array still holds it */
    return dtype == wanted;
}

static int has_shape(const Py_buffer *obs, PyObject *shape) {
    if (PyTuple_GET_SIZE(shape) != obs->ndim) return 0;
    for (int axis = 0; axis < obs->ndim; axis++)
        if (PyLong_AsSsize_t(PyTuple_GET_ITEM(shape, axis)) != obs->shape[axis]) return 0;
    return 1;
}

static int append(PyObject *recorder, PyObject *stream, PyObject **shortcut, Head *head, const Py_buffer *obs) {
    Py_ssize_t size = PyByteArray_GET_SIZE(shortcut[PAD]), row_bytes = sizeof(Head) + obs->len;
    int64_t room, tick = head->is_step && shortcut[TICK] == Py_True;
    if (PyByteArray_GET_SIZE(shortcut[LATEST]) != row_bytes) return 0;
    if (!read_number(stream, the_room, &room) || room <= 0) return 0;
    if (!read_number(shortcut[CLOCK], the_value, &head->clock) || head->clock == INT64_MAX) return 0;
    if (PyByteArray_Resize(shortcut[PAD], size + row_bytes) < 0) return 0;

    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    head->time = (double)(now.tv_sec * 1000000000LL + now.tv_nsec) / 1e9;
    head->clock += tick;
    head->calls_before = (uint32_t)(PyList_GET_SIZE(shortcut[TAPE]) / TAPE_WIDTH);
    char *row = PyByteArray_AS_STRING(shortcut[PAD]) + size;
    memcpy(row, head, sizeof(Head));
    memcpy(row + sizeof(Head), obs->buf, obs->len);
    memcpy(PyByteArray_AS_STRING(shortcut[LATEST]), row, row_bytes);
    /* These fail only for want of memory. The row is written, so the call must count as taken all the same. */
    (void)(write_number(shortcut[CLOCK], the_value, head->clock) && write_number(stream, the_room, room - 1) &&
           PyObject_SetAttr(recorder, the__last, shortcut[LATEST]) == 0);
    return 1;
}

static PyObject *took(PyObject *recorder, Head *head, PyObject *obs, PyObject *info) {
    if (Py_TYPE(obs) != ndarray || !(info == Py_None || (PyDict_CheckExact(info) && !PyDict_GET_SIZE(info))))
        Py_RETURN_FALSE;
    int taken = 0;
    PyObject *stream = PyObject_GetAttr(recorder, the__stream);
    PyObject *tuple = stream ? PyObject_GetAttr(stream, the_shortcut) : NULL;
    if (tuple && PyTuple_Check(tuple)) {
        PyObject **shortcut = PySequence_Fast_ITEMS(tuple);
        Py_buffer view;
        if (has_dtype(obs, shortcut[DTYPE]) && PyObject_GetBuffer(obs, &view, PyBUF_ND) == 0) { /* if contiguous */
            taken = has_shape(&view, shortcut[SHAPE]) && append(recorder, stream, shortcut, head, &view);
            PyBuffer_Release(&view);
        }
    }
    Py_XDECREF(tuple);
    Py_XDECREF(stream);
    PyErr_Clear(); /* the Python path takes the call, and says what is wrong with it */
    return PyBool_FromLong(taken);
}

static int is_flag(PyObject *flag) { return PyBool_Check(flag) || Py_TYPE(flag) == bool_; }

static PyObject *took_step(PyObject *module, PyObject *const *given, Py_ssize_t count) {
    if (count != 7) return PyErr_Format(PyExc_TypeError, "took_step takes 7 arguments");
    PyObject *action = given[1], *reward = given[3], *terminated = given[4], *truncated = given[5];
    if (!(PyLong_CheckExact(action) || Py_TYPE(action) == int64) || !is_flag(terminated) ||
        !(PyFloat_CheckExact(reward) || Py_TYPE(reward) == float64) || !is_flag(truncated))
        Py_RETURN_FALSE;
    int overflow;
    Head head = {.action = PyLong_AsLongLongAndOverflow(action, &overflow), .reward = PyFloat_AS_DOUBLE(reward),
                 .is_step = 1, .terminated = PyObject_IsTrue(terminated), .truncated = PyObject_IsTrue(truncated)};
    if (overflow) Py_RETURN_FALSE;
    return took(given[0], &head, given[2], given[6]);
}

static PyObject *took_reset(PyObject *module, PyObject *const *given, Py_ssize_t count) {
    if (count != 3) return PyErr_Format(PyExc_TypeError, "took_reset takes 3 arguments");
    Head head = {0};
    return took(given[0], &head, given[1], given[2]);
}

static PyObject *take(PyObject *module, PyObject *arguments) {
    PyObject *rows, *tape, *calls;
    if (!PyArg_ParseTuple(arguments, "YO!O!", &rows, &PyList_Type, &tape, &PyList_Type, &calls)) return NULL;
    /* The caller makes `calls`: a new list could start the collector, whose finalisers may let another thread run. */
    PyObject *copy = PyBytes_FromStringAndSize(PyByteArray_AS_STRING(rows), PyByteArray_GET_SIZE(rows));
    if (copy && (PyList_SetSlice(calls, 0, 0, tape) < 0 || PyList_SetSlice(tape, 0, PY_SSIZE_T_MAX, NULL) < 0 ||
                 PyByteArray_Resize(rows, 0) < 0))
        Py_CLEAR(copy);
    return copy;
}

#define FAST(function) {#function, (PyCFunction)(void (*)(void))function, METH_FASTCALL, NULL}
static PyMethodDef functions[] = {FAST(took_step), FAST(took_reset), {"take", take, METH_VARARGS, NULL}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_pad", NULL, -1, functions};

PyMODINIT_FUNC PyInit__pad(void) {
#define INTERN(name) if (!(the_##name = PyUnicode_InternFromString(#name))) return NULL;
    NAMES(INTERN)
    PyObject *numpy = PyImport_ImportModule("numpy");
#define FIND(type) (type = (PyTypeObject *)PyObject_GetAttrString(numpy, #type))
    int found = numpy && FIND(ndarray) && FIND(int64) && FIND(float64) && FIND(bool_);
    Py_XDECREF(numpy);
    return found ? PyModule_Create(&definition) : NULL;
}
