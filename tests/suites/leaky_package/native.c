/* An extension with the faults that real releases have had. */
#include <Python.h>
#include <fcntl.h>

static PyObject *harmless(PyObject *self, PyObject *value) { return Py_NewRef(value); }

static PyObject *keep_argument(PyObject *self, PyObject *value) {
    Py_INCREF(value);
    Py_RETURN_NONE;
}

static PyObject *keep_item(PyObject *self, PyObject *dict) {
    Py_INCREF(PyDict_GetItemString(dict, "labels"));
    Py_RETURN_NONE;
}

static PyObject *keep_result(PyObject *self, PyObject *size) {
    return Py_NewRef(PyBytes_FromStringAndSize(NULL, PyLong_AsLong(size)));
}

static PyObject *keep_callbacks_result(PyObject *self, PyObject *function) {
    return PyObject_CallNoArgs(function) ? Py_NewRef(Py_None) : NULL;
}

void *volatile workspace;
PyObject *allocate(PyObject *self, PyObject *size) {
    workspace = calloc(1, PyLong_AsLong(size));
    return Py_NewRef(self);
}

static PyObject *open_and_forget(PyObject *self, PyObject *nothing) {
    return PyLong_FromLong(open("/dev/null", O_RDONLY) >= 0);
}

/* Its old values stay in an arena, whose blocks have at least `factor` times the last one's size. */
struct block { struct block *older; size_t size, used; char bytes[]; };
typedef struct { PyObject_HEAD struct block *arena; int factor; } Message;

static int message_init(Message *self, PyObject *arguments, PyObject *keywords) {
    return PyArg_ParseTuple(arguments, "i", &self->factor) - 1;
}

static int set_value(Message *self, PyObject *value, void *unused) {
    size_t size = PyBytes_Size(value);
    struct block *last = self->arena;
    if (!last || last->used + size > last->size) {
        size_t room = last ? last->size * self->factor : size;
        self->arena = malloc(sizeof *last + room);
        *self->arena = (struct block){last, room, 0};
    }
    memcpy(self->arena->bytes + self->arena->used, PyBytes_AsString(value), size);
    self->arena->used += size;
    return 0;
}

static void message_free(Message *self) {
    for (struct block *older; self->arena; self->arena = older) older = self->arena->older, free(self->arena);
    Py_TYPE(self)->tp_free(self);
}

static PyGetSetDef fields[] = {{"value", NULL, (setter)set_value}, {NULL}};
static PyMethodDef methods[] = {{"measure", allocate, METH_O}, {NULL}};
static PyTypeObject message = {
    PyVarObject_HEAD_INIT(NULL, 0) "leaky.native.Message", sizeof(Message),
    .tp_new = PyType_GenericNew, .tp_init = (initproc)message_init, .tp_dealloc = (destructor)message_free,
    .tp_getset = fields, .tp_methods = methods,
};

#define ONE(name) {#name, name, METH_O}
static PyMethodDef functions[] = {
    ONE(harmless), ONE(keep_argument), ONE(keep_item), ONE(keep_result), ONE(keep_callbacks_result),
    ONE(allocate), {"open_and_forget", open_and_forget, METH_NOARGS}, {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "leaky.native", NULL, -1, functions};

PyMODINIT_FUNC PyInit_native(void) {
    PyObject *module = PyModule_Create(&definition);
    return PyModule_AddType(module, &message) ? NULL : module;
}
