#include <Python.h>

static PyObject* on_cpu(PyObject*, PyObject* args) {
  double x;
  if (!PyArg_ParseTuple(args, "d", &x)) return nullptr;
  return PyFloat_FromDouble(x * x);
}

#ifdef WITH_CUDA
const char* square_on_gpu(double* x);

static PyObject* on_gpu(PyObject*, PyObject* args) {
  double x;
  if (!PyArg_ParseTuple(args, "d", &x)) return nullptr;
  if (const char* error = square_on_gpu(&x)) return PyErr_Format(PyExc_RuntimeError, "%s", error);
  return PyFloat_FromDouble(x);
}
#endif

static PyMethodDef functions[] = {
    {"on_cpu", on_cpu, METH_VARARGS, "Squares a number."},
#ifdef WITH_CUDA
    {"on_gpu", on_gpu, METH_VARARGS, "Squares a number on the GPU."},
#endif
    {nullptr},
};

static PyModuleDef module = {PyModuleDef_HEAD_INIT, "square", nullptr, -1, functions};

PyMODINIT_FUNC PyInit_square() { return PyModule_Create(&module); }
