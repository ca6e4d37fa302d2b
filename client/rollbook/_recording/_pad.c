/* Writes a recorder's usual calls as rows of bytes. It is optional, and pad.py gives its contract.
 *
 * It keeps no state of its own, and never lets go of the GIL, so each function is atomic to the sealing thread.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <time.h>

#define TAPE_WIDTH 9
#define MOST_ARRAYS 5
#define MOST_ARRAY_BYTES 8192 /* `_MOST_ARRAY_BYTES` in pad.py */

/* The start of every row: `_HEAD` in pad.py. */
typedef struct {
    int64_t clock;
    double time;
    uint32_t calls_before;
    uint8_t is_step, unused[3];
} Head;

/* What a single recorder's row has between that and the observation: `_SCALARS` in pad.py. */
typedef struct __attribute__((packed)) {
    int64_t action;
    double reward;
    uint8_t terminated, truncated;
} Scalars;

typedef struct {
    int is_step;
    const Scalars *scalars; /* or NULL */
    PyObject *arrays[MOST_ARRAYS];
    int count;
} Call;

/* The items of `Shortcut` in pad.py. */
enum { PAD, LATEST, TAPE, CLOCK, TICKS, ARRAYS };

#define NAMES(X) X(_stream) X(_last) X(shortcut) X(room) X(value) X(dtype)
#define DECLARE(name) static PyObject *the_##name;
NAMES(DECLARE)
static PyTypeObject *ndarray, *int64, *float64, *bool_;

/* These return 0 if they fail, which only means that the call is not a usual one. */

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

/* Copies an array that is contiguous and has `form`, a dtype and a shape. Returns where its bytes end. */
static char *copy_array(PyObject *array, PyObject *form, char *at, const char *end) {
    PyObject *dtype = Py_TYPE(array) == ndarray ? PyObject_GetAttr(array, the_dtype) : NULL;
    int fits = dtype && PyObject_RichCompareBool(dtype, PyTuple_GET_ITEM(form, 0), Py_EQ) > 0;
    Py_XDECREF(dtype);
    Py_buffer view;
    if (!fits || PyObject_GetBuffer(array, &view, PyBUF_ND) < 0) return NULL;
    PyObject *shape = PyTuple_GET_ITEM(form, 1);
    fits = PyTuple_GET_SIZE(shape) == view.ndim && view.len <= end - at;
    for (int axis = 0; fits && axis < view.ndim; axis++)
        fits = PyLong_AsSsize_t(PyTuple_GET_ITEM(shape, axis)) == view.shape[axis];
    at = fits ? (char *)memcpy(at, view.buf, view.len) + view.len : NULL;
    PyBuffer_Release(&view);
    return at;
}

/* All of a row but its head. */
static int fill(char *row, Py_ssize_t row_bytes, const Call *call, PyObject *forms) {
    char *at = row + sizeof(Head);
    if (call->scalars) at = (char *)memcpy(at, call->scalars, sizeof(Scalars)) + sizeof(Scalars);
    for (int index = 0; at && index < call->count; index++)
        at = copy_array(call->arrays[index], PyTuple_GET_ITEM(forms, index), at, row + row_bytes);
    return at == row + row_bytes;
}

static int append(PyObject *recorder, PyObject *stream, PyObject **shortcut, const Call *call) {
    /* The row is made apart from the pad. An array that NumPy refuses makes an exception, which can start the
     * collector, whose finalisers may let the sealing thread take the pad. */
    char row[sizeof(Head) + sizeof(Scalars) + MOST_ARRAY_BYTES];
    Py_ssize_t row_bytes = PyByteArray_GET_SIZE(shortcut[LATEST]);
    if (row_bytes > (Py_ssize_t)sizeof(row) || PyTuple_GET_SIZE(shortcut[ARRAYS]) != call->count) return 0;
    if (!fill(row, row_bytes, call, shortcut[ARRAYS])) return 0;

    Head head = {.calls_before = (uint32_t)(PyList_GET_SIZE(shortcut[TAPE]) / TAPE_WIDTH), .is_step = call->is_step};
    int64_t room, ticks = call->is_step ? PyLong_AsLongLong(shortcut[TICKS]) : 0;
    if (!read_number(stream, the_room, &room) || room <= 0) return 0;
    if (!read_number(shortcut[CLOCK], the_value, &head.clock) || head.clock > INT64_MAX - ticks) return 0;
    head.clock += ticks;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    head.time = (double)(now.tv_sec * 1000000000LL + now.tv_nsec) / 1e9;
    memcpy(row, &head, sizeof(Head));

    Py_ssize_t size = PyByteArray_GET_SIZE(shortcut[PAD]);
    if (PyByteArray_Resize(shortcut[PAD], size + row_bytes) < 0) return 0;
    memcpy(PyByteArray_AS_STRING(shortcut[PAD]) + size, row, row_bytes);
    memcpy(PyByteArray_AS_STRING(shortcut[LATEST]), row, row_bytes);
    /* These fail only for want of memory. The row is written, so the call must count as taken all the same. */
    (void)(write_number(shortcut[CLOCK], the_value, head.clock) && write_number(stream, the_room, room - 1) &&
           PyObject_SetAttr(recorder, the__last, shortcut[LATEST]) == 0);
    return 1;
}

static PyObject *took(PyObject *recorder, const Call *call, PyObject *info) {
    if (info != Py_None && !(PyDict_CheckExact(info) && !PyDict_GET_SIZE(info))) Py_RETURN_FALSE;
    PyObject *stream = PyObject_GetAttr(recorder, the__stream);
    PyObject *shortcut = stream ? PyObject_GetAttr(stream, the_shortcut) : NULL;
    int taken = shortcut && PyTuple_Check(shortcut) && append(recorder, stream, PySequence_Fast_ITEMS(shortcut), call);
    Py_XDECREF(shortcut);
    Py_XDECREF(stream);
    PyErr_Clear(); /* the Python path takes the call, and says what is wrong with it */
    return PyBool_FromLong(taken);
}

static int is_flag(PyObject *flag) { return PyBool_Check(flag) || Py_TYPE(flag) == bool_; }

enum { RECORDER, ACTION, OBS, REWARD, TERMINATED, TRUNCATED, INFO, STEP_ARGUMENTS };

static PyObject *took_step(PyObject *module, PyObject *const *given, Py_ssize_t count) {
    if (count != STEP_ARGUMENTS) return PyErr_Format(PyExc_TypeError, "took_step takes 7 arguments");
    PyObject *action = given[ACTION], *reward = given[REWARD];
    if (!(PyLong_CheckExact(action) || Py_TYPE(action) == int64) || !is_flag(given[TERMINATED]) ||
        !(PyFloat_CheckExact(reward) || Py_TYPE(reward) == float64) || !is_flag(given[TRUNCATED]))
        Py_RETURN_FALSE;
    int overflow;
    Scalars scalars = {PyLong_AsLongLongAndOverflow(action, &overflow), PyFloat_AS_DOUBLE(reward),
                       PyObject_IsTrue(given[TERMINATED]), PyObject_IsTrue(given[TRUNCATED])};
    if (overflow) Py_RETURN_FALSE;
    return took(given[RECORDER], &(Call){1, &scalars, {given[OBS]}, 1}, given[INFO]);
}

static PyObject *took_vector_step(PyObject *module, PyObject *const *given, Py_ssize_t count) {
    if (count != STEP_ARGUMENTS) return PyErr_Format(PyExc_TypeError, "took_vector_step takes 7 arguments");
    Call call = {1, NULL, {given[ACTION], given[REWARD], given[TERMINATED], given[TRUNCATED], given[OBS]}, 5};
    return took(given[RECORDER], &call, given[INFO]);
}

static PyObject *took_reset(PyObject *module, PyObject *const *given, Py_ssize_t count) {
    if (count != 3) return PyErr_Format(PyExc_TypeError, "took_reset takes 3 arguments");
    return took(given[RECORDER], &(Call){0, &(Scalars){0}, {given[1]}, 1}, given[2]);
}

static PyObject *take(PyObject *module, PyObject *arguments) {
    PyObject *pad, *tape, *calls;
    if (!PyArg_ParseTuple(arguments, "YO!O!", &pad, &PyList_Type, &tape, &PyList_Type, &calls)) return NULL;
    /* The caller makes `calls`: a new list could start the collector, whose finalisers may let another thread run. */
    PyObject *copy = PyBytes_FromStringAndSize(PyByteArray_AS_STRING(pad), PyByteArray_GET_SIZE(pad));
    if (copy && (PyList_SetSlice(calls, 0, 0, tape) < 0 || PyList_SetSlice(tape, 0, PY_SSIZE_T_MAX, NULL) < 0 ||
                 PyByteArray_Resize(pad, 0) < 0))
        Py_CLEAR(copy);
    return copy;
}

#define FAST(function) {#function, (PyCFunction)(void (*)(void))function, METH_FASTCALL, NULL}
static PyMethodDef functions[] = {
    FAST(took_step), FAST(took_vector_step), FAST(took_reset), {"take", take, METH_VARARGS, NULL}, {NULL},
};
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
