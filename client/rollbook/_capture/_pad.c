/* Writes a recorder's usual calls as rows of bytes, or on its tape. It is optional, and pad.py gives its contract.
 *
 * A call is added, and all are taken, with no Python code running in between, so that each is atomic to other threads.
 */
#define PY_SSIZE_T_CLEAN
#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>
#include <numpy/arrayscalars.h>
#include <structmember.h>
#include <time.h>

#define TAPE_WIDTH 9 /* tape.py gives the items */
#define MOST_FIRST_BYTES (4 << 20)

/* `FIELDS` in pad.py, which is also the order of `took_step`'s arguments. */
enum { ACTION, OBS, REWARD, TERMINATED, TRUNCATED, FIELDS, INFO = FIELDS };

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
    npy_intp *shape; /* of a sample that the pad keeps alive */
    Py_ssize_t offset, bytes;
} Field;

typedef struct {
    PyObject_HEAD
    long long room, ticks;
    PyObject *tape, *last;
    Counter *clock;

    PyObject *copy, *pack, *sample; /* NULL until the tape is opened */
    Field packed;

    PyObject *samples; /* NULL until rows are opened */
    PyObject *rows;    /* a bytearray with spare room, or NULL while there are no rows */
    PyObject *latest;  /* the last row that was taken */
    Py_ssize_t row_bytes, size, size_before;
    Field fields[FIELDS];
} Pad;

static PyObject *nobody; /* an empty dict by agent. What is on the tape is never changed */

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

static int is_false(PyObject *flag) { return flag == Py_False || flag == PyArrayScalar_False; }

static int is_empty(PyObject *info) { return info == Py_None || (PyDict_CheckExact(info) && !PyDict_GET_SIZE(info)); }

static int is_float(PyObject *value) { return is_scalar(value, &PyFloat_Type, &PyDoubleArrType_Type); }

static Field field_of(PyArrayObject *sample, Py_ssize_t offset) {
    return (Field){PyArray_TYPE(sample), PyArray_NDIM(sample), PyArray_DIMS(sample), offset, PyArray_NBYTES(sample)};
}

static int has_form(PyObject *value, const Field *field) {
    PyArrayObject *array = (PyArrayObject *)value;
    if (!PyArray_CheckExact(value) || PyArray_TYPE(array) != field->type || PyArray_NDIM(array) != field->ndim) return 0;
    for (int axis = 0; axis < field->ndim; axis++)
        if (PyArray_DIM(array, axis) != field->shape[axis]) return 0;
    return PyArray_ISNOTSWAPPED(array);
}

static double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (double)(now.tv_sec * 1000000000LL + now.tv_nsec) / 1e9;
}

/* These return 0 if the value is not a usual one. They set no exception. */

static int put_scalar(int type, PyObject *value, char *at) {
    int overflow = 0;
    if (type == NPY_BOOL && is_scalar(value, &PyBool_Type, &PyBoolArrType_Type))
        *at = PyBool_Check(value) ? value == Py_True : PyArrayScalar_VAL(value, Bool) != 0;
    else if (type == NPY_INT64 && is_scalar(value, &PyLong_Type, &PyInt64ArrType_Type))
        *(int64_t *)at = PyLong_CheckExact(value) ? PyLong_AsLongLongAndOverflow(value, &overflow)
                                                  : ((PyInt64ScalarObject *)value)->obval;
    else if (type == NPY_DOUBLE && is_float(value))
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
    if (!has_form(value, field) || !PyArray_IS_C_CONTIGUOUS((PyArrayObject *)value)) return 0;
    memcpy(row + field->offset, PyArray_DATA((PyArrayObject *)value), field->bytes);
    return 1;
}

/* Where the next row goes, or NULL if the call is for the tape. The row counts only once `finish_row` has it. */
static char *begin_row(Pad *pad, PyObject *info) {
    if (!pad->samples || pad->room <= 0 || !is_empty(info)) return NULL;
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
    Head *head = (Head *)row;
    head->clock = pad->clock->value += is_step ? pad->ticks : 0;
    head->time = seconds_now();
    head->calls_before = (uint32_t)(PyList_GET_SIZE(pad->tape) / TAPE_WIDTH);
    head->is_step = (uint8_t)is_step;
    pad->size += pad->row_bytes;
    pad->room--;
    if (pad->last != Py_Ellipsis) Py_XSETREF(pad->last, Py_NewRef(Py_Ellipsis));
    Py_RETURN_TRUE;
}

/* Puts a step on the tape, and takes over the references to its `values`. If one is NULL it only lets go of them. */
static PyObject *tape_step(Pad *pad, PyObject **values) {
    int made = 0;
    while (made <= INFO && values[made]) made++;
    PyObject *call = made > INFO ? PyTuple_New(TAPE_WIDTH) : NULL;
    if (!call) {
        for (int item = 0; item <= INFO; item++) Py_XDECREF(values[item]);
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_False);
    }
    PyTuple_SET_ITEM(call, 0, Py_NewRef(Py_None));
    for (int item = 0; item <= INFO; item++) PyTuple_SET_ITEM(call, 1 + item, values[item]);
    PyTuple_SET_ITEM(call, TAPE_WIDTH - 2, PyLong_FromLongLong(pad->clock->value += pad->ticks));
    PyTuple_SET_ITEM(call, TAPE_WIDTH - 1, PyFloat_FromDouble(seconds_now()));
    if (PyErr_Occurred() || PyList_SetSlice(pad->tape, PY_SSIZE_T_MAX, PY_SSIZE_T_MAX, call) < 0) {
        Py_DECREF(call);
        return NULL;
    }
    pad->room--;
    Py_XSETREF(pad->last, call);
    Py_RETURN_TRUE;
}

/* A new reference, or NULL: with no exception, the value is not a plain one. */
static PyObject *copied(const Pad *pad, PyObject *value) {
    if (value == Py_None || PyLong_CheckExact(value)) return Py_NewRef(value);
    PyObject *made = PyObject_CallOneArg(pad->copy, value);
    if (made == Py_None) Py_CLEAR(made);
    return made;
}

static PyObject *took_step(Pad *pad, PyObject *const *given, Py_ssize_t count) {
    if (count != FIELDS + 1) return PyErr_Format(PyExc_TypeError, "took_step takes 6 arguments");
    char *row = begin_row(pad, given[INFO]);
    for (int item = 0; row && item < FIELDS; item++)
        if (!put(pad, item, given[item], row)) row = NULL;
    if (row) return finish_row(pad, row, 1);

    if (!pad->pack || pad->room <= 0 || !is_false(given[TERMINATED]) || !is_false(given[TRUNCATED])) Py_RETURN_FALSE;
    if (!is_float(given[REWARD]) || !has_form(given[OBS], &pad->packed)) Py_RETURN_FALSE;
    if (given[INFO] != Py_None && !PyDict_CheckExact(given[INFO])) Py_RETURN_FALSE;
    PyObject *values[INFO + 1] = {[TERMINATED] = Py_NewRef(Py_False), [TRUNCATED] = Py_NewRef(Py_False)};
    if ((values[INFO] = copied(pad, is_empty(given[INFO]) ? Py_None : given[INFO])) &&
        (values[ACTION] = copied(pad, given[ACTION])) && (values[OBS] = PyObject_CallOneArg(pad->pack, given[OBS])))
        values[REWARD] = PyFloat_FromDouble(PyFloat_AS_DOUBLE(given[REWARD]));
    return tape_step(pad, values);
}

static int is_given(PyObject *value) { return value != Py_None; }

static int is_array(PyObject *value) { return PyArray_CheckExact(value); }

/* Whether it is a dict whose values all pass `test` and, unless `agents` is NULL, whose keys are those, in order. */
static int holds(PyObject *dict, PyObject *agents, int (*test)(PyObject *)) {
    /* A subclass will do if it reads its entries as a dict does, as `defaultdict` does. */
    if (!PyDict_Check(dict) || Py_TYPE(dict)->tp_iter != PyDict_Type.tp_iter) return 0;
    if (Py_TYPE(dict)->tp_as_mapping->mp_subscript != PyDict_Type.tp_as_mapping->mp_subscript) return 0;
    if (agents && PyDict_GET_SIZE(dict) != PyList_GET_SIZE(agents)) return 0;
    PyObject *key, *value;
    for (Py_ssize_t at = 0, index = 0; PyDict_Next(dict, &at, &key, &value); index++) {
        if (!test(value)) return 0;
        PyObject *agent = agents ? PyList_GET_ITEM(agents, index) : key;
        if (key == agent) continue;
        if (!PyUnicode_CheckExact(key) || !PyUnicode_CheckExact(agent) || PyUnicode_Compare(key, agent)) return 0;
    }
    return 1;
}

static PyObject *own_float(const Pad *pad, PyObject *value) { return PyNumber_Float(value); }

/* A dict with the same agents, and what `own` makes of each one's value. NULL if that fails for any. */
static PyObject *by_agent(const Pad *pad, PyObject *given, PyObject *(*own)(const Pad *, PyObject *)) {
    PyObject *made = PyDict_New(), *agent, *value;
    for (Py_ssize_t at = 0; made && PyDict_Next(given, &at, &agent, &value);) {
        Py_INCREF(agent); /* its hash may be Python code, which may change `given` */
        value = own(pad, value);
        if (!value || PyDict_SetItem(made, agent, value) < 0) Py_CLEAR(made);
        Py_XDECREF(value);
        Py_DECREF(agent);
    }
    return made;
}

static PyObject *took_agents(Pad *pad, PyObject *const *arguments, Py_ssize_t count) {
    if (count != FIELDS + 2 || !PyList_Check(arguments[0]))
        return PyErr_Format(PyExc_TypeError, "took_agents takes a list and 6 more arguments");
    PyObject *agents = arguments[0], *const *given = arguments + 1;
    if (!pad->copy || pad->room <= 0 || !PyDict_CheckExact(given[ACTION]) || !holds(given[ACTION], agents, is_given) ||
        !holds(given[OBS], agents, is_array) || !holds(given[REWARD], agents, is_float) ||
        !holds(given[TERMINATED], NULL, is_false) || !holds(given[TRUNCATED], NULL, is_false) ||
        !holds(given[INFO], NULL, is_empty))
        Py_RETURN_FALSE;
    PyObject *values[INFO + 1] = {[ACTION] = Py_NewRef(given[ACTION])};
    for (int item = TERMINATED; item <= INFO; item++) values[item] = Py_NewRef(nobody);
    if ((values[OBS] = by_agent(pad, given[OBS], copied))) values[REWARD] = by_agent(pad, given[REWARD], own_float);
    return tape_step(pad, values);
}

static PyObject *took_reset(Pad *pad, PyObject *const *given, Py_ssize_t count) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "took_reset takes 2 arguments");
    char *row = begin_row(pad, given[1]);
    if (!row || !put(pad, OBS, given[0], memset(row, 0, pad->row_bytes))) Py_RETURN_FALSE;
    return finish_row(pad, row, 0);
}

static PyObject *open_with(Pad *pad, PyObject *clock, long long ticks) {
    Py_XSETREF(pad->clock, (Counter *)Py_NewRef(clock));
    pad->ticks = ticks;
    Py_RETURN_NONE;
}

static PyObject *open_rows(Pad *pad, PyObject *arguments) {
    PyObject *clock, *samples;
    long long ticks;
    Py_ssize_t row_bytes;
    if (!PyArg_ParseTuple(arguments, "O!LnO!", &counter_type, &clock, &ticks, &row_bytes, &PyTuple_Type, &samples))
        return NULL;
    if (pad->samples || PyTuple_GET_SIZE(samples) != FIELDS || row_bytes % sizeof(int64_t))
        return PyErr_Format(PyExc_ValueError, "rows are opened once, with five samples, and aligned");
    for (int item = 0; item < FIELDS; item++) {
        PyArrayObject *sample;
        Py_ssize_t offset;
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(samples, item), "O!n", &PyArray_Type, &sample, &offset)) return NULL;
        if (offset < (Py_ssize_t)sizeof(Head) || offset + PyArray_NBYTES(sample) > row_bytes)
            return PyErr_Format(PyExc_ValueError, "a field lies outside its row");
        pad->fields[item] = field_of(sample, offset);
    }
    pad->samples = Py_NewRef(samples);
    pad->row_bytes = row_bytes;
    return open_with(pad, clock, ticks);
}

static PyObject *open_tape(Pad *pad, PyObject *arguments) {
    PyObject *clock, *copy, *pack, *sample;
    long long ticks;
    if (!PyArg_ParseTuple(arguments, "O!LOOO!", &counter_type, &clock, &ticks, &copy, &pack, &PyArray_Type, &sample))
        return NULL;
    if (pad->copy) return PyErr_Format(PyExc_ValueError, "the tape is opened once");
    pad->copy = Py_NewRef(copy);
    pad->pack = pack == Py_None ? NULL : Py_NewRef(pack);
    pad->sample = Py_NewRef(sample);
    pad->packed = field_of((PyArrayObject *)sample, 0);
    return open_with(pad, clock, ticks);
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
    PyObject *held[] = {pad->tape, pad->last, (PyObject *)pad->clock, pad->copy, pad->pack,
                        pad->sample, pad->samples, pad->rows, pad->latest};
    for (size_t index = 0; index < Py_ARRAY_LENGTH(held); index++) Py_XDECREF(held[index]);
    Py_TYPE(pad)->tp_free(pad);
}

#define METHOD(name, function, flags) {name, (PyCFunction)(void (*)(void))function, flags}
static PyMethodDef pad_methods[] = {
    METHOD("took_step", took_step, METH_FASTCALL),
    METHOD("took_reset", took_reset, METH_FASTCALL),
    METHOD("took_agents", took_agents, METH_FASTCALL),
    METHOD("_open_rows", open_rows, METH_VARARGS),
    METHOD("_open_tape", open_tape, METH_VARARGS),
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
    if (!(nobody = PyDict_New())) return NULL;
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddType(module, &counter_type) < 0 || PyModule_AddType(module, &pad_type) < 0))
        Py_CLEAR(module);
    return module;
}
