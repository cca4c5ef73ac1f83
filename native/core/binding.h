// Describes C++ functions to Python, which calls them through ctypes.
//
// Each signature is deduced from the function's own type, so the two sides cannot disagree.
#pragma once

#include <cstdint>
#include <type_traits>

namespace snugfit {

struct PythonObject;  // a PyObject, borrowed

// 0 for success, the bytes needed if the budget is too small, or minus the drive's errno.
enum class Status : int64_t {};

// One letter for each type. `snugfit/memory/cpu/core.py` maps them to those of ctypes.
template <typename Type>
constexpr char code_of() {
  if constexpr (std::is_void_v<Type>) {
    return 'v';
  } else if constexpr (std::is_same_v<Type, PythonObject*>) {
    return 'O';
  } else if constexpr (std::is_pointer_v<Type>) {
    return 'P';
  } else if constexpr (std::is_same_v<Type, bool>) {
    return '?';
  } else if constexpr (std::is_same_v<Type, double>) {
    return 'd';
  } else {
    static_assert(sizeof(Type) == sizeof(int64_t));
    return std::is_same_v<Type, Status> ? 's' : 'q';
  }
}

enum class Gil : int64_t { Released, Held };  // during the call

struct Binding {
  const char* name = nullptr;       // null at the end of a table
  const char* signature = nullptr;  // the result's code, then the arguments'
  void* function = nullptr;
  Gil gil = Gil::Released;
};

template <typename Result, typename... Arguments>
Binding bind_function(const char* name, Result (*function)(Arguments...), Gil gil) {
  static constexpr char signature[] = {code_of<Result>(), code_of<Arguments>()..., 0};
  return {name, signature, reinterpret_cast<void*>(function), gil};
}

// For a function, or a lambda that captures nothing.
template <typename Function>
Binding bind(const char* name, Function function, Gil gil = Gil::Released) {
  return bind_function(name, +function, gil);
}

}  // namespace snugfit
