// The parts of CPython that the core calls. They are looked up at run time, so that building needs
// none of Python's headers. Each is null in a program without Python.
#pragma once

#include <dlfcn.h>
#include <sys/types.h>

namespace snugfit::python {

template <typename Function>
Function* find(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

inline const auto add_pending_call = find<int(int (*)(void*), void*)>("Py_AddPendingCall");
inline const auto call_object = find<void*(void*, void*)>("PyObject_CallObject");
inline const auto release_object = find<void(void*)>("Py_DecRef");
inline const auto type_slot = find<void*(void*, int)>("PyType_GetSlot");
inline const auto type_flags = find<unsigned long(void*)>("PyType_GetFlags");
inline const auto untrack = find<void(void*)>("PyObject_GC_UnTrack");
inline const auto track = find<void(void*)>("PyObject_GC_Track");
inline const auto list_size = find<ssize_t(void*)>("PyList_Size");
inline const auto list_item = find<void*(void*, ssize_t)>("PyList_GetItem");
inline const auto enable_collector = find<int()>("PyGC_Enable");
inline const auto disable_collector = find<int()>("PyGC_Disable");
inline const auto check_gil = find<int()>("PyGILState_Check");
inline const auto release_gil = find<void*()>("PyEval_SaveThread");
inline const auto take_gil = find<void(void*)>("PyEval_RestoreThread");

inline bool holds_gil() { return check_gil && check_gil(); }

// Runs `wait` without the GIL, whether or not this thread holds it.
template <typename Wait>
void without_gil(Wait wait) {
  void* state = holds_gil() ? release_gil() : nullptr;
  wait();
  if (state) take_gil(state);
}

}  // namespace snugfit::python
