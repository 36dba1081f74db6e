// The part of NumPy that kernels may use, for their C++ translation. See language.py.
#ifndef FASTPATH_RUNTIME_HPP
#define FASTPATH_RUNTIME_HPP

#include <algorithm>
#include <cmath>
#include <cstring>
#include <type_traits>
#include <vector>

#define FASTPATH_INLINE static inline __attribute__((always_inline))

namespace fastpath {

// A null type means that the Python error is already set.
struct Failure {
  PyObject* type;
  const char* message;
};

// Owns every array made during one call, so that views are plain values and errors leak nothing.
class Arena {
  std::vector<PyObject*> owned;

 public:
  Arena() { owned.reserve(8); }
  Arena(const Arena&) = delete;
  ~Arena() {
    for (PyObject* object : owned) Py_DECREF(object);
  }
  PyArrayObject* keep(void* object) {
    if (!object) throw Failure{nullptr, nullptr};
    owned.push_back(static_cast<PyObject*>(object));
    return static_cast<PyArrayObject*>(object);
  }
};

template <class E>
constexpr int type_number() {
  if (std::is_same_v<E, bool>) return NPY_BOOL;
  if (std::is_floating_point_v<E>) return sizeof(E) == 4 ? NPY_FLOAT32 : NPY_FLOAT64;
  constexpr bool sign = std::is_signed_v<E>;
  if (sizeof(E) == 1) return sign ? NPY_INT8 : NPY_UINT8;
  if (sizeof(E) == 2) return sign ? NPY_INT16 : NPY_UINT16;
  if (sizeof(E) == 4) return sign ? NPY_INT32 : NPY_UINT32;
  return sign ? NPY_INT64 : NPY_UINT64;
}

template <int N>
struct Tuple {
  npy_intp items[N ? N : 1];
  npy_intp at(npy_intp d) const { return items[d]; }
  npy_intp product() const {
    npy_intp result = 1;
    for (int d = 0; d < N; d++) result *= items[d];
    return result;
  }
};

template <class... Ints>
Tuple<sizeof...(Ints)> tuple(Ints... items) {
  return {{npy_intp(items)...}};
}
inline Tuple<1> as_shape(npy_intp length) { return {{length}}; }
template <int N>
Tuple<N> as_shape(Tuple<N> shape) {
  return shape;
}

// A borrowed view of N axes. As in Numba, the type says whether it is known to be C-contiguous.
template <class E, int N, bool Contiguous>
struct Array {
  E* data;
  Tuple<N> lengths, steps;  // steps are in bytes
  PyArrayObject* owner;

  static Array of(PyArrayObject* array) {
    Array view{static_cast<E*>(PyArray_DATA(array)), {}, {}, array};
    for (int d = 0; d < N; d++) {
      view.lengths.items[d] = PyArray_DIM(array, d);
      view.steps.items[d] = PyArray_STRIDE(array, d);
    }
    return view;
  }

  const Tuple<N>& shape() const { return lengths; }
  const Tuple<N>& strides() const { return steps; }
  npy_intp size() const { return lengths.product(); }
  npy_intp itemsize() const { return sizeof(E); }
  E item() const { return *data; }
  E dtype() const { return E(); }

  // An element, or with fewer indices than axes, a view.
  template <class... Ints>
  decltype(auto) at(Ints... indices) const {
    constexpr int given = sizeof...(Ints);
    const npy_intp index[] = {npy_intp(indices)...};
    npy_intp offset = 0;
    E* start;
    if constexpr (Contiguous) {
      for (int d = 0; d < N; d++) offset = offset * lengths.at(d) + (d < given ? index[d] : 0);
      start = data + offset;
    } else {
      for (int d = 0; d < given; d++) offset += index[d] * steps.at(d);
      start = reinterpret_cast<E*>(reinterpret_cast<char*>(data) + offset);
    }
    if constexpr (given == N) {
      return *start;
    } else {
      Array<E, N - given, Contiguous> view{start, {}, {}, owner};
      for (int d = given; d < N; d++) {
        view.lengths.items[d - given] = lengths.at(d);
        view.steps.items[d - given] = steps.at(d);
      }
      return view;
    }
  }

  Array slice(npy_intp start, npy_intp stop) const {
    Array view = *this;
    view.data = reinterpret_cast<E*>(reinterpret_cast<char*>(data) + start * steps.at(0));
    view.lengths.items[0] = stop - start;
    return view;
  }

  // x[::a, ::b], where each step is 1 or -1.
  template <class... Ints>
  Array<E, N, false> stepped(Ints... signs) const {
    const npy_intp sign[N] = {npy_intp(signs)...};
    Array<E, N, false> view{data, lengths, steps, owner};
    for (int d = 0; d < N; d++) {
      if (sign[d] >= 0 || size() == 0) continue;
      char* last = reinterpret_cast<char*>(view.data) + (lengths.at(d) - 1) * steps.at(d);
      view.data = reinterpret_cast<E*>(last);
      view.steps.items[d] = -steps.at(d);
    }
    return view;
  }

  Array<E, N, false> T() const {
    Array<E, N, false> view{data, {}, {}, owner};
    for (int d = 0; d < N; d++) {
      view.lengths.items[d] = lengths.at(N - 1 - d);
      view.steps.items[d] = steps.at(N - 1 - d);
    }
    return view;
  }

  template <int M>
  Array<E, M, true> packed_as(Tuple<M> shape) const {
    Array<E, M, true> view{data, shape, {}, owner};
    npy_intp step = sizeof(E);
    for (int d = M - 1; d >= 0; step *= shape.at(d--)) view.steps.items[d] = step;
    return view;
  }

  template <class Shape>
  auto reshape(Shape shape) const {
    static_assert(Contiguous, "reshape needs an array known to be contiguous");
    return packed_as(as_shape(shape));
  }

  template <class Other>
  Array<Other, N, Contiguous> view(Other) const {
    static_assert(sizeof(Other) == sizeof(E), "a view keeps the size of the elements");
    return {reinterpret_cast<Other*>(data), lengths, steps, owner};
  }

  bool has_zero_stride() const {
    for (int d = 0; d < N; d++)
      if (steps.at(d) == 0 && lengths.at(d) > 1) return true;
    return false;
  }
  // Whether the last two axes are a matrix that BLAS cannot read as it lies.
  bool is_hostile() const {
    const npy_intp a = steps.at(N - 2), b = steps.at(N - 1), item = sizeof(E);
    return a <= 0 || b <= 0 || (a != item && b != item);
  }

  struct Flags {
    bool c, f;
    bool c_contiguous() const { return c; }
    bool f_contiguous() const { return f; }
  };
  bool is_packed() const {
    npy_intp step = sizeof(E);
    for (int d = N - 1; d >= 0; step *= lengths.at(d--))
      if (lengths.at(d) != 1 && steps.at(d) != step) return size() == 0;
    return true;
  }
  Flags flags() const { return {Contiguous || is_packed(), T().is_packed()}; }

  // A new reference to a NumPy array that shows this view.
  PyArrayObject* to_numpy() const {
    bool whole = data == PyArray_DATA(owner) && N == PyArray_NDIM(owner);
    for (int d = 0; whole && d < N; d++)
      whole = lengths.at(d) == PyArray_DIM(owner, d) && steps.at(d) == PyArray_STRIDE(owner, d);
    Py_INCREF(owner);
    if (whole) return owner;
    Array copy = *this;
    auto* view = reinterpret_cast<PyArrayObject*>(
        PyArray_New(&PyArray_Type, N, copy.lengths.items, type_number<E>(), copy.steps.items, data,
                    0, PyArray_FLAGS(owner) & NPY_ARRAY_WRITEABLE, nullptr));
    if (!view) {
      Py_DECREF(owner);
      throw Failure{nullptr, nullptr};
    }
    PyArray_SetBaseObject(view, reinterpret_cast<PyObject*>(owner));
    return view;
  }
};

// What a kernel's entry returns: arrays that its arena owns, whatever the layout of the views.
template <class... Views>
std::vector<PyArrayObject*> results(Arena& arena, Views... views) {
  return {arena.keep(views.to_numpy())...};
}

namespace np {

using bool_ = bool;
using int8 = npy_int8;
using int16 = npy_int16;
using int32 = npy_int32;
using int64 = npy_int64;
using uint8 = npy_uint8;
using uint16 = npy_uint16;
using uint32 = npy_uint32;
using uint64 = npy_uint64;
using float32 = npy_float32;
using float64 = npy_float64;

template <int N, class E>
Array<E, N, true> allocate(Arena& arena, Tuple<N> shape, E) {
  PyArrayObject* array = arena.keep(PyArray_SimpleNew(N, shape.items, type_number<E>()));
  return Array<E, N, true>::of(array).packed_as(shape);
}

template <class Shape, class E>
auto empty(Arena& arena, Shape shape, E dtype) {
  return allocate(arena, as_shape(shape), dtype);
}

template <class Shape, class E>
auto zeros(Arena& arena, Shape shape, E dtype) {
  auto array = empty(arena, shape, dtype);
  std::memset(array.data, 0, array.size() * sizeof(E));
  return array;
}

template <class E, int N, bool Contiguous>
Array<E, N, true> ascontiguousarray(Arena& arena, Array<E, N, Contiguous> x) {
  if (Contiguous || x.is_packed()) return x.packed_as(x.lengths);
  PyArrayObject* copy = arena.keep(PyArray_NewCopy(arena.keep(x.to_numpy()), NPY_CORDER));
  return Array<E, N, true>::of(copy).packed_as(x.lengths);
}

inline double sqrt(Arena&, double x) { return std::sqrt(x); }

}  // namespace np

template <class A, class B>
std::common_type_t<A, B> min(Arena&, A a, B b) {
  return b < a ? b : a;
}
template <class A, class B>
std::common_type_t<A, B> max(Arena&, A a, B b) {
  return b > a ? b : a;
}
template <class A>
A abs(Arena&, A a) {
  return std::abs(a);
}

template <int N>
Tuple<N> with_length(Arena&, Tuple<N> shape, npy_intp axis, npy_intp length) {
  shape.items[axis] = length;
  return shape;
}

inline void check_signals(Arena&) {
  if (PyErr_CheckSignals()) throw Failure{nullptr, nullptr};
}

template <class E>
npy_int64 key_bits(Arena&, E key) {
  if constexpr (std::is_floating_point_v<E>) {
    const double wide = double(key) + 0.0;  // which turns -0.0 into 0.0
    npy_int64 bits;
    std::memcpy(&bits, &wide, sizeof bits);
    return bits;
  } else {
    return npy_int64(key);
  }
}

template <class E>
void sort_in_place(Arena&, Array<E, 1, true> x) {
  std::sort(x.data, x.data + x.size());
}

// An operand as BLAS can read it: the same memory, or else a copy in the nearest order.
template <class E, int N, bool Contiguous>
PyObject* for_blas(Arena& arena, Array<E, N, Contiguous> x) {
  PyArrayObject* array = arena.keep(x.to_numpy());
  const npy_intp a = x.steps.at(N - 2), b = x.steps.at(N - 1), item = sizeof(E);
  const bool by_rows = b == item && a >= item * x.lengths.at(N - 1);
  const bool by_columns = a == item && b >= item * x.lengths.at(N - 2);
  if (!by_rows && !by_columns) {
    const bool fortran = N == 2 && a != 0 && std::abs(a) < std::abs(b);
    array = arena.keep(PyArray_NewCopy(array, fortran ? NPY_FORTRANORDER : NPY_CORDER));
  }
  return reinterpret_cast<PyObject*>(array);
}

// NumPy brings its own BLAS, so this is fast whether or not PyTensor has one.
template <class E, int N, bool A, bool B>
Array<E, N, true> matmul(Arena& arena, Array<E, N, A> a, Array<E, N, B> b) {
  PyObject *left = for_blas(arena, a), *right = for_blas(arena, b);
  PyObject* product = N == 2 ? PyArray_MatrixProduct2(left, right, nullptr)
                             : PyNumber_MatrixMultiply(left, right);
  return np::ascontiguousarray(arena, Array<E, N, false>::of(arena.keep(product)));
}

template <class E, bool A, bool B>
void matmul_into(Arena& arena, Array<E, 2, A> a, Array<E, 2, B> b, Array<E, 2, true> out) {
  PyArrayObject* target = arena.keep(out.to_numpy());
  arena.keep(PyArray_MatrixProduct2(for_blas(arena, a), for_blas(arena, b), target));
}

template <class View>
auto flat(Arena& arena, View x) {
  return np::ascontiguousarray(arena, x).reshape(x.size());
}

template <class E, int N, bool Contiguous>
Array<E, 3, true> fold(Arena& arena, Array<E, N, Contiguous> x, npy_intp axis) {
  Tuple<3> shape = {{1, 1, 1}};
  for (int d = 0; d < N; d++) shape.items[(d >= axis) + (d > axis)] *= x.lengths.at(d);
  return np::ascontiguousarray(arena, x).reshape(shape);
}

}  // namespace fastpath

#endif
