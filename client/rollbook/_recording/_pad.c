/* Writes a recorder's usual calls as rows of bytes. It is optional, and pad.py gives its contract.
 *
 * Nothing here runs Python code or lets go of the GIL, so each method is atomic to the sealing thread.
 */
#define PY_SSIZE_T_CLEAN
#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>
#include <numpy/arrayscalars.h>
#include <structmember.h>
#include <time.h>

#define TAPE_WIDTH 9
#define MOST_FIRST_BYTES (4 << 20)

/* `FIELDS` in pad.py, which is also the order of `took_step`'s arguments. */
enum { ACTION, OBS, REWARD, TERMINATED, TRUNCATED, FIELDS };

/* The start of every row: `_HEAD` in pad.py. */
typedef struct {
    int64_t clock;
    double time;
    uint32_t calls_before;
    uint8_t is_step;
} Head;

typedef struct {
    PyObject_HEAD
    long long value;
} Counter;

typedef struct {
    int type, ndim;
    npy_intp *shape; /* of an array that `Pad.samples` keeps alive */
    Py_ssize_t offset, bytes;
} Field;

typedef struct {
    PyObject_HEAD
    long long room, ticks;
    PyObject *tape, *last, *samples;
    Counter *clock;   /* NULL until it is opened */
    PyObject *rows;   /* a bytearray with spare room, or NULL while there are no rows */
    PyObject *latest; /* the last row that was taken */
    Py_ssize_t row_bytes, size, size_before;
    Field fields[FIELDS];
} Pad;

static PyMemberDef counter_members[] = {{"value", T_LONGLONG, offsetof(Counter, value)}, {NULL}};

static PyTypeObject counter_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "Counter",
    .tp_basicsize = sizeof(Counter),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = PyType_GenericNew,
    .tp_members = counter_members,
};

static int is_scalar(PyObject *value, PyTypeObject *python, PyTypeObject *numpy) {
    return Py_TYPE(value) == python || Py_TYPE(value) == numpy;
}

/* These return 0 if the value is not a usual one. They set no exception. */

static int put_scalar(int type, PyObject *value, char *at) {
    int overflow = 0;
    if (type == NPY_BOOL && is_scalar(value, &PyBool_Type, &PyBoolArrType_Type))
        *at = PyBool_Check(value) ? value == Py_True : PyArrayScalar_VAL(value, Bool) != 0;
    else if (type == NPY_INT64 && is_scalar(value, &PyLong_Type, &PyInt64ArrType_Type))
        *(int64_t *)at = PyLong_CheckExact(value) ? PyLong_AsLongLongAndOverflow(value, &overflow)
                                                  : ((PyInt64ScalarObject *)value)->obval;
    else if (type == NPY_DOUBLE && is_scalar(value, &PyFloat_Type, &PyDoubleArrType_Type))
        *(double *)at = PyFloat_AS_DOUBLE(value);
    else
        return 0;
    return !overflow;
}

static int put(const Pad *pad, int item, PyObject *value, char *row) {
    const Field *field = &pad->fields[item];
    if (!field->ndim) return put_scalar(field->type, value, row + field->offset);
    if (item >= TERMINATED && value == Py_False) {
        memset(row + field->offset, 0, field->bytes);
        return 1;
    }
    PyArrayObject *array = (PyArrayObject *)value;
    if (!PyArray_CheckExact(value) || PyArray_TYPE(array) != field->type || PyArray_NDIM(array) != field->ndim ||
        !PyArray_ISNOTSWAPPED(array) || !PyArray_IS_C_CONTIGUOUS(array))
        return 0;
    for (int axis = 0; axis < field->ndim; axis++)
        if (PyArray_DIM(array, axis) != field->shape[axis]) return 0;
    memcpy(row + field->offset, PyArray_DATA(array), field->bytes);
    return 1;
}

/* Where the next row goes, or NULL if the call is for the tape. The row counts only once `finish_row` has it. */
static char *begin_row(Pad *pad, PyObject *info) {
    if (!pad->clock || pad->room <= 0) return NULL;
    if (info != Py_None && !(PyDict_CheckExact(info) && !PyDict_GET_SIZE(info))) return NULL;
    if (!pad->rows && !(pad->rows = PyByteArray_FromStringAndSize(NULL, 0))) goto no_memory;
    Py_ssize_t needed = pad->size + pad->row_bytes;
    /* It starts as large as it last was: growing may move it, and pages that are never written cost nothing. */
    if (needed > PyByteArray_GET_SIZE(pad->rows) &&
        PyByteArray_Resize(pad->rows, Py_MAX(2 * needed, Py_MIN(2 * pad->size_before, MOST_FIRST_BYTES))) < 0)
        goto no_memory;
    return PyByteArray_AS_STRING(pad->rows) + pad->size;
no_memory:
    PyErr_Clear();
    return NULL;
}

static PyObject *finish_row(Pad *pad, char *row, int is_step) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    Head *head = (Head *)row;
    head->clock = pad->clock->value += is_step ? pad->ticks : 0;
    head->time = (double)(now.tv_sec * 1000000000LL + now.tv_nsec) / 1e9;
    head->calls_before = (uint32_t)(PyList_GET_SIZE(pad->tape) / TAPE_WIDTH);
    head->is_step = (uint8_t)is_step;
    pad->size += pad->row_bytes;
    pad->room--;
    if (pad->last != Py_Ellipsis) Py_XSETREF(pad->last, Py_NewRef(Py_Ellipsis));
    Py_RETURN_TRUE;
}

static PyObject *took_step(Pad *pad, PyObject *const *given, Py_ssize_t count) {
    if (count != FIELDS + 1) return PyErr_Format(PyExc_TypeError, "took_step takes 6 arguments");
    char *row = begin_row(pad, given[FIELDS]);
    if (!row) Py_RETURN_FALSE;
    for (int item = 0; item < FIELDS; item++)
        if (!put(pad, item, given[item], row)) Py_RETURN_FALSE;
    return finish_row(pad, row, 1);
}

static PyObject *took_reset(Pad *pad, PyObject *const *given, Py_ssize_t count) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "took_reset takes 2 arguments");
    char *row = begin_row(pad, given[1]);
    if (!row || !put(pad, OBS, given[0], memset(row, 0, pad->row_bytes))) Py_RETURN_FALSE;
    return finish_row(pad, row, 0);
}

static PyObject *open_pad(Pad *pad, PyObject *arguments) {
    PyObject *clock, *samples;
    long long ticks;
    Py_ssize_t row_bytes;
    if (!PyArg_ParseTuple(arguments, "O!LnO!", &counter_type, &clock, &ticks, &row_bytes, &PyTuple_Type, &samples))
        return NULL;
    if (pad->clock || PyTuple_GET_SIZE(samples) != FIELDS || row_bytes % sizeof(int64_t))
        return PyErr_Format(PyExc_ValueError, "a pad is opened once, with five samples and aligned rows");
    for (int item = 0; item < FIELDS; item++) {
        PyArrayObject *sample;
        Py_ssize_t offset;
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(samples, item), "O!n", &PyArray_Type, &sample, &offset)) return NULL;
        Field field = {PyArray_TYPE(sample), PyArray_NDIM(sample), PyArray_DIMS(sample), offset, PyArray_NBYTES(sample)};
        if (offset < (Py_ssize_t)sizeof(Head) || offset + field.bytes > row_bytes)
            return PyErr_Format(PyExc_ValueError, "a field lies outside its row");
        pad->fields[item] = field;
    }
    pad->samples = Py_NewRef(samples);
    pad->clock = (Counter *)Py_NewRef(clock);
    pad->ticks = ticks;
    pad->row_bytes = row_bytes;
    Py_RETURN_NONE;
}

static PyObject *latest_row(Pad *pad, PyObject *unused) {
    if (!pad->size) return Py_NewRef(pad->latest ? pad->latest : Py_None);
    return PyBytes_FromStringAndSize(PyByteArray_AS_STRING(pad->rows) + pad->size - pad->row_bytes, pad->row_bytes);
}

static PyObject *take(Pad *pad, PyObject *calls) {
    /* The caller makes `calls`: a new list could start the collector, whose finalisers may let another thread run. */
    PyObject *latest = latest_row(pad, NULL);
    if (!latest) return NULL;
    Py_XSETREF(pad->latest, latest);
    if (pad->rows && PyByteArray_Resize(pad->rows, pad->size) < 0) return NULL;
    if (!PyList_Check(calls)) return PyErr_Format(PyExc_TypeError, "take needs a list");
    if (PyList_SetSlice(calls, 0, 0, pad->tape) < 0 || PyList_SetSlice(pad->tape, 0, PY_SSIZE_T_MAX, NULL) < 0)
        return NULL;
    PyObject *rows = pad->rows ? pad->rows : Py_NewRef(Py_None);
    pad->rows = NULL;
    pad->size_before = pad->size;
    pad->size = 0;
    return rows;
}

static PyObject *new_pad(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    Pad *pad = (Pad *)type->tp_alloc(type, 0);
    if (!pad) return NULL;
    pad->last = Py_NewRef(Py_None);
    if (!(pad->tape = PyList_New(0))) Py_CLEAR(pad);
    return (PyObject *)pad;
}

/* A call can lead back to its pad through an agent's id. The lists and dicts on that way let the collector break it. */
static int visit_pad(Pad *pad, visitproc visit, void *arg) {
    Py_VISIT(pad->tape);
    Py_VISIT(pad->last);
    return 0;
}

static void free_pad(Pad *pad) {
    PyObject_GC_UnTrack(pad);
    PyObject *held[] = {pad->tape, pad->last, pad->samples, (PyObject *)pad->clock, pad->rows, pad->latest};
    for (size_t index = 0; index < Py_ARRAY_LENGTH(held); index++) Py_XDECREF(held[index]);
    Py_TYPE(pad)->tp_free(pad);
}

#define METHOD(name, function, flags) {name, (PyCFunction)(void (*)(void))function, flags}
static PyMethodDef pad_methods[] = {
    METHOD("took_step", took_step, METH_FASTCALL),
    METHOD("took_reset", took_reset, METH_FASTCALL),
    METHOD("_open", open_pad, METH_VARARGS),
    METHOD("_latest_row", latest_row, METH_NOARGS),
    METHOD("_take", take, METH_O),
    {NULL},
};

static PyMemberDef pad_members[] = {
    {"room", T_LONGLONG, offsetof(Pad, room)},
    {"last", T_OBJECT_EX, offsetof(Pad, last)},
    {"tape", T_OBJECT_EX, offsetof(Pad, tape), READONLY},
    {"held_bytes", T_PYSSIZET, offsetof(Pad, size), READONLY},
    {NULL},
};

static PyTypeObject pad_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "BarePad",
    .tp_basicsize = sizeof(Pad),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .tp_new = new_pad,
    .tp_traverse = (traverseproc)visit_pad,
    .tp_dealloc = (destructor)free_pad,
    .tp_methods = pad_methods,
    .tp_members = pad_members,
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_pad", NULL, -1};

PyMODINIT_FUNC PyInit__pad(void) {
    import_array();
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddType(module, &counter_type) < 0 || PyModule_AddType(module, &pad_type) < 0))
        Py_CLEAR(module);
    return module;
}
