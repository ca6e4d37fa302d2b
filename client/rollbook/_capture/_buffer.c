/* The compiled twin of `StepBuffer` in buffer.py, which has the contract. forms.py describes the forms.
 *
 * No Python code runs while a row is written or the rows are taken, so other threads see each as one act.
 */
#define PY_SSIZE_T_CLEAN
#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>
#include <numpy/arrayscalars.h>
#include <structmember.h>
#include <time.h>
#include <unistd.h>

#define NO_ROOM -1
#define MOST_BLANK_BYTES 256
#define MOST_FIRST_BYTES (4 << 20)

/* These three are `FormKind` in forms.py, and the states of a field and `HEAD` in row_layout.py. */
enum { NOTHING, IGNORED, NUMBER, SCALAR, ARRAY, DICT, TUPLE, LIST, FLAGS, FALSE_FLAGS };
enum { ABSENT, IN_ROW, ASIDE };
typedef struct {
    int64_t clock;
    double time;
    int64_t key;
} Head;

/* A form, as `Form.flattened` gives it. The forms of its parts follow it. */
typedef struct {
    int kind;
    Py_ssize_t bytes, length, span;
    PyObject *detail;
} Form;

typedef struct {
    PyObject_HEAD
    long long room, calls, ticks;
    int pid;
    Py_buffer clock;
    PyObject *aside, *described; /* `described` keeps the details of `forms` alive */
    Form *forms;
    Py_ssize_t fields, row_bytes;
    PyObject *data; /* a bytearray with spare room, or NULL while there are no rows */
    Py_ssize_t size, size_before;
    Py_ssize_t latest_end; /* in `data`; 0 once that row has been taken, and copied to `latest_row` */
    PyObject *latest_row, *latest_aside;
} StepBuffer;

static char *put_strided(PyArrayObject *array, int axis, const char *from, char *to) {
    npy_intp bytes = PyArray_ITEMSIZE(array);
    if (axis == PyArray_NDIM(array)) return (char *)memcpy(to, from, bytes) + bytes;
    for (npy_intp at = 0; at < PyArray_DIM(array, axis); at++)
        to = put_strided(array, axis + 1, from + at * PyArray_STRIDE(array, axis), to);
    return to;
}

/* The functions that put a value return 0 if it does not have the form. They set no exception. */

static int put_array(const Form *form, PyObject *value, char *to) {
    PyArrayObject *array = (PyArrayObject *)value, *sample = (PyArrayObject *)form->detail;
    if (!PyArray_CheckExact(value) || PyArray_TYPE(array) != PyArray_TYPE(sample)) return 0;
    if (!PyArray_ISNOTSWAPPED(array) || PyArray_NDIM(array) != PyArray_NDIM(sample)) return 0;
    for (int axis = 0; axis < PyArray_NDIM(array); axis++)
        if (PyArray_DIM(array, axis) != PyArray_DIM(sample, axis)) return 0;
    if (PyArray_IS_C_CONTIGUOUS(array))
        memcpy(to, PyArray_DATA(array), form->bytes);
    else /* NumPy's own copy may let go of the GIL */
        put_strided(array, 0, PyArray_DATA(array), to);
    return 1;
}

static int put_number(const Form *form, PyObject *value, char *to) {
    if (!PyFloat_CheckExact(value) && PySet_Contains(form->detail, (PyObject *)Py_TYPE(value)) <= 0) goto unfit;
    double number = PyFloat_AsDouble(value);
    if (number == -1 && PyErr_Occurred()) goto unfit;
    memcpy(to, &number, sizeof(number));
    return 1;
unfit:
    PyErr_Clear();
    return 0;
}

static int put_scalar(const Form *form, PyObject *value, char *to) {
    PyTypeObject *type = (PyTypeObject *)form->detail;
    int overflow = 0;
    if (type == &PyBoolArrType_Type && PyBool_Check(value))
        *to = value == Py_True;
    else if (type == &PyInt64ArrType_Type && PyLong_CheckExact(value))
        memcpy(to, &(int64_t){PyLong_AsLongLongAndOverflow(value, &overflow)}, sizeof(int64_t));
    else if (type == &PyDoubleArrType_Type && PyFloat_CheckExact(value))
        memcpy(to, &(double){PyFloat_AS_DOUBLE(value)}, sizeof(double));
    else if (Py_TYPE(value) == type) /* all of NumPy's numbers keep their bytes at the same place */
        memcpy(to, (char *)value + offsetof(PyDoubleScalarObject, obval), form->bytes);
    else
        return 0;
    return !overflow;
}

static int put(const Form *form, PyObject *value, char *to) {
    const Form *part = form + 1;
    PyObject *key, *item;
    switch (form->kind) {
    case IGNORED:
        return 1;
    case NUMBER:
        return put_number(form, value, to);
    case SCALAR:
        return put_scalar(form, value, to);
    case ARRAY:
        return put_array(form, value, to);
    case DICT:
        if (!(PyDict_CheckExact(value) || PyODict_CheckExact(value)) || PyDict_GET_SIZE(value) != form->length) return 0;
        for (Py_ssize_t at = 0, index = 0; PyDict_Next(value, &at, &key, &item); to += part->bytes, part += part->span) {
            PyObject *wanted = PyTuple_GET_ITEM(form->detail, index++);
            if (key != wanted && (!PyUnicode_CheckExact(key) || PyUnicode_Compare(key, wanted))) return 0;
            if (!put(part, item, to)) return 0;
        }
        return 1;
    case TUPLE:
    case LIST: /* whose items all have one form */
        if ((PyObject *)Py_TYPE(value) != form->detail || Py_SIZE(value) != form->length) return 0;
        for (Py_ssize_t at = 0; at < form->length; at++, to += part->bytes, part += form->kind == TUPLE ? part->span : 0)
            if (!put(part, PySequence_Fast_GET_ITEM(value, at), to)) return 0;
        return 1;
    case FLAGS:
    case FALSE_FLAGS:
        if (value == Py_False) return memset(to, 0, form->bytes), 1;
        if (!put(part, value, to)) return 0;
        for (Py_ssize_t at = 0; form->kind == FALSE_FLAGS && at < form->bytes; at++)
            if (to[at]) return 0;
        return 1;
    }
    return 0;
}

/* Where the next row goes. It counts only once `size` has grown. */
static char *next_row(StepBuffer *self) {
    if (!self->data && !(self->data = PyByteArray_FromStringAndSize(NULL, 0))) return NULL;
    Py_ssize_t needed = self->size + self->row_bytes;
    /* It starts as large as it last was: growing may move it, and pages that are never written cost nothing. */
    if (needed > PyByteArray_GET_SIZE(self->data) &&
        PyByteArray_Resize(self->data, Py_MAX(2 * needed, Py_MIN(2 * self->size_before, MOST_FIRST_BYTES))) < 0)
        return NULL;
    return PyByteArray_AS_STRING(self->data) + self->size;
}

static double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (double)(now.tv_sec * 1000000000LL + now.tv_nsec) / 1e9;
}

static PyObject *add(StepBuffer *self, PyObject *const *given, Py_ssize_t count) {
    if (count < 2 || count > self->fields + 1 || !PyLong_CheckExact(given[0]))
        return PyErr_Format(PyExc_TypeError, "add takes a mask and the fields of a call");
    PyObject *const *values = given + 1, *aside = NULL, *key = NULL;
    long is_aside = PyLong_AsLong(given[0]) | (values[0] != Py_None), unfit = 0;
    count--;
    /* This comes before the row, since a new tuple may start the collector, which may run any code. */
    if (is_aside && !(aside = PyTuple_New(count))) return NULL;
    for (Py_ssize_t field = 0; aside && field < count; field++)
        PyTuple_SET_ITEM(aside, field, Py_NewRef(is_aside >> field & 1 ? values[field] : Py_None));
    if (self->room <= 0 || (self->pid && self->pid != getpid())) {
        Py_XDECREF(aside);
        return PyLong_FromLong(NO_ROOM);
    }
    char *row = next_row(self);
    if (!row) goto failed;
    char *to = row + sizeof(Head);
    const Form *form = self->forms;
    for (Py_ssize_t field = 0; field < self->fields; field++, to += 1 + form->bytes, form += form->span) {
        *to = field >= count || values[field] == Py_None ? ABSENT : is_aside >> field & 1 ? ASIDE : IN_ROW;
        if (*to == IN_ROW && !put(form, values[field], to + 1)) unfit |= 1L << field;
        if (*to == ABSENT && form->bytes > MOST_BLANK_BYTES && !is_aside && field < count) unfit |= 1L << field;
    }
    if (unfit) {
        Py_XDECREF(aside);
        return PyLong_FromLong(unfit);
    }
    if (aside && (!(key = PyLong_FromLongLong(self->calls + 1)) || PyDict_SetItem(self->aside, key, aside) < 0))
        goto failed;
    Py_XDECREF(key);
    self->calls++;
    self->room--;
    int64_t *clock = self->clock.buf;
    Head head = {*clock += values[0] == Py_None ? self->ticks : 0, seconds_now(), aside ? self->calls : 0};
    memcpy(row, &head, sizeof(head));
    self->latest_end = self->size += self->row_bytes;
    Py_XSETREF(self->latest_aside, aside);
    return PyLong_FromLong(0);
failed:
    Py_XDECREF(key);
    Py_XDECREF(aside);
    return NULL;
}

static PyObject *append(StepBuffer *self, PyObject *row) {
    if (!PyBytes_Check(row) || PyBytes_GET_SIZE(row) != self->row_bytes)
        return PyErr_Format(PyExc_ValueError, "append takes the bytes of one row");
    char *to = next_row(self);
    if (!to) return NULL;
    memcpy(to, PyBytes_AS_STRING(row), self->row_bytes);
    self->size += self->row_bytes;
    Py_RETURN_NONE;
}

static int copy_latest_row(StepBuffer *self) {
    if (!self->latest_end) return 0;
    const char *row = PyByteArray_AS_STRING(self->data) + self->latest_end - self->row_bytes;
    Py_XSETREF(self->latest_row, PyBytes_FromStringAndSize(row, self->row_bytes));
    self->latest_end = 0;
    return self->latest_row ? 0 : -1;
}

static PyObject *latest(StepBuffer *self, PyObject *unused) {
    if (copy_latest_row(self) < 0) return NULL;
    return Py_BuildValue("(NN)", Py_NewRef(self->latest_row ? self->latest_row : Py_None),
                         Py_NewRef(self->latest_aside ? self->latest_aside : Py_None));
}

static PyObject *take(StepBuffer *self, PyObject *unused) {
    if (!self->data) return PyByteArray_FromStringAndSize(NULL, 0);
    if (copy_latest_row(self) < 0 || PyByteArray_Resize(self->data, self->size) < 0) return NULL;
    PyObject *data = self->data;
    self->data = NULL;
    self->size_before = self->size;
    self->size = 0;
    return data;
}

static PyObject *new_buffer(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    PyObject *layout;
    StepBuffer *self = (StepBuffer *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    if (!PyArg_ParseTuple(arguments, "Ow*Li", &layout, &self->clock, &self->ticks, &self->pid)) goto failed;
    if (!(self->aside = PyDict_New()) || !(self->described = PyObject_GetAttrString(layout, "flattened"))) goto failed;
    Py_ssize_t count = PyTuple_Size(self->described);
    if (count < 0) goto failed;
    if (!(self->forms = PyMem_New(Form, count))) {
        PyErr_NoMemory();
        goto failed;
    }
    for (Form *form = self->forms; form < self->forms + count; form++)
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(self->described, form - self->forms), "innnO", &form->kind,
                              &form->bytes, &form->length, &form->span, &form->detail))
            goto failed;
    self->row_bytes = sizeof(Head);
    for (Form *form = self->forms; form < self->forms + count; form += form->span, self->fields++)
        self->row_bytes += 1 + form->bytes;
    return (PyObject *)self;
failed:
    Py_DECREF(self);
    return NULL;
}

/* A call can lead back to its buffer through an agent's id. The dicts on that way let the collector break the cycle. */
static int visit_buffer(StepBuffer *self, visitproc visit, void *arg) {
    Py_VISIT(self->aside);
    Py_VISIT(self->latest_aside);
    return 0;
}

static void free_buffer(StepBuffer *self) {
    PyObject_GC_UnTrack(self);
    PyBuffer_Release(&self->clock);
    PyMem_Free(self->forms);
    PyObject *held[] = {self->aside, self->described, self->data, self->latest_row, self->latest_aside};
    for (size_t index = 0; index < Py_ARRAY_LENGTH(held); index++) Py_XDECREF(held[index]);
    Py_TYPE(self)->tp_free(self);
}

#define METHOD(function, flags) {#function, (PyCFunction)(void (*)(void))function, flags}
static PyMethodDef methods[] = {
    METHOD(add, METH_FASTCALL), METHOD(append, METH_O), METHOD(latest, METH_NOARGS), METHOD(take, METH_NOARGS), {NULL},
};

static PyMemberDef members[] = {
    {"room", T_LONGLONG, offsetof(StepBuffer, room)},
    {"calls", T_LONGLONG, offsetof(StepBuffer, calls), READONLY},
    {"aside", T_OBJECT_EX, offsetof(StepBuffer, aside), READONLY},
    {"held_bytes", T_PYSSIZET, offsetof(StepBuffer, size), READONLY},
    {NULL},
};

static PyTypeObject buffer_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "StepBuffer",
    .tp_basicsize = sizeof(StepBuffer),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = new_buffer,
    .tp_traverse = (traverseproc)visit_buffer,
    .tp_dealloc = (destructor)free_buffer,
    .tp_methods = methods,
    .tp_members = members,
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_buffer", NULL, -1};

PyMODINIT_FUNC PyInit__buffer(void) {
    import_array();
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddType(module, &buffer_type) < 0) Py_CLEAR(module);
    return module;
}
