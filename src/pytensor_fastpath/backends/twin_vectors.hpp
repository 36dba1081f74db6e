// The vectors that kernels see. Below 512 bits they are two registers: see vectors.py.
#ifndef FASTPATH_TWIN_VECTORS_HPP
#define FASTPATH_TWIN_VECTORS_HPP

namespace fastpath {

#if defined(__AVX512F__)
using namespace single;
#else

#define FASTPATH_OPERATOR(Result, Operand, op)                                     \
  friend inline __attribute__((always_inline)) Result operator op(Operand a, Operand b) { \
    return {a.low op b.low, a.high op b.high};                                     \
  }

template <class E>
struct Vector {
  using Half = single::Vector<E>;
  using Same = Vector;  // as a parameter's type, it lets a plain number convert
  static constexpr int lanes = 2 * Half::lanes;
  Half low, high;

  Vector(Half first, Half second) : low(first), high(second) {}
  template <class Number, class = std::enable_if_t<std::is_arithmetic_v<Number>>>
  Vector(Number number) : low(number), high(number) {}

  struct Mask {
    using Owner = Vector;
    typename Half::Mask low, high;
    FASTPATH_OPERATOR(Mask, Mask, &)
    FASTPATH_OPERATOR(Mask, Mask, |)
    FASTPATH_OPERATOR(Mask, Mask, ^)
    friend Mask operator~(Mask a) { return {~a.low, ~a.high}; }
  };

  FASTPATH_OPERATOR(Vector, Vector, +)
  FASTPATH_OPERATOR(Vector, Vector, -)
  FASTPATH_OPERATOR(Vector, Vector, *)
  FASTPATH_OPERATOR(Vector, Vector, /)
  FASTPATH_OPERATOR(Mask, Vector, <)
  FASTPATH_OPERATOR(Mask, Vector, <=)
  FASTPATH_OPERATOR(Mask, Vector, >)
  FASTPATH_OPERATOR(Mask, Vector, >=)
  FASTPATH_OPERATOR(Mask, Vector, ==)
  FASTPATH_OPERATOR(Mask, Vector, !=)
  friend Vector operator-(Vector a) { return {-a.low, -a.high}; }
};

template <class E>
FASTPATH_INLINE npy_intp lane_count(Arena&, const Array<E, 1, true>&) {
  return Vector<E>::lanes;
}
template <class E>
FASTPATH_INLINE Vector<E> load(Arena& arena, const Array<E, 1, true>& array, npy_intp offset) {
  constexpr int half = Vector<E>::lanes / 2;
  return {single::load(arena, array, offset), single::load(arena, array, offset + half)};
}
template <class E>
FASTPATH_INLINE void store(Arena& arena, const Array<E, 1, true>& array, npy_intp at, Vector<E> v) {
  single::store(arena, array, at, v.low);
  single::store(arena, array, at + v.lanes / 2, v.high);
}
template <class E>
FASTPATH_INLINE Vector<E> spread(Arena&, const Array<E, 1, true>& array, npy_intp offset) {
  return array.data[offset];
}
template <class E>
FASTPATH_INLINE Vector<E> splat(Arena&, E number) {
  return number;
}

template <class Mask, class V = typename Mask::Owner>
FASTPATH_INLINE V select(Arena& arena, Mask mask, typename V::Same a, typename V::Same b) {
  return {single::select(arena, mask.low, a.low, b.low),
          single::select(arena, mask.high, a.high, b.high)};
}
template <class E, class V = Vector<E>>
FASTPATH_INLINE V fused(Arena& arena, Vector<E> a, typename V::Same b, typename V::Same c) {
  return {single::fused(arena, a.low, b.low, c.low), single::fused(arena, a.high, b.high, c.high)};
}

#define FASTPATH_ON_BOTH(name)                                        \
  template <class E>                                                  \
  FASTPATH_INLINE Vector<E> name(Arena& arena, Vector<E> v) {         \
    return {single::name(arena, v.low), single::name(arena, v.high)}; \
  }
FASTPATH_ON_BOTH(root)
FASTPATH_ON_BOTH(magnitude)
FASTPATH_ON_BOTH(to_single)
FASTPATH_ON_BOTH(shift_to_exponent)
FASTPATH_ON_BOTH(shift_from_exponent)

template <class E>
FASTPATH_INLINE E lane_sum(Arena& arena, Vector<E> v) {
  return single::lane_sum(arena, v.low + v.high);
}
FASTPATH_INLINE Vector<double>::Mask nonzero_bytes(Arena& arena, npy_uint64 word) {
  constexpr int half = 8 * Vector<double>::Half::lanes;
  return {single::nonzero_bytes(arena, word), single::nonzero_bytes(arena, word >> half)};
}
template <class Mask>
FASTPATH_INLINE bool any_lane(Arena& arena, Mask mask) {
  return single::any_lane(arena, mask.low | mask.high);
}
#endif

#define FASTPATH_LANEWISE(name)                                                      \
  template <class E, class... Others>                                                \
  FASTPATH_INLINE Vector<E> lanewise_##name(Arena&, Vector<E> v, Others... others) { \
    struct Lanes {                                                                   \
      E at[Vector<E>::lanes];                                                        \
      Lanes(Vector<E> whole) { std::memcpy(at, &whole, sizeof at); }                 \
    } result(v);                                                                     \
    for (int l = 0; l < v.lanes; l++)                                                \
      result.at[l] = std::name(result.at[l], Lanes(others).at[l]...);                \
    std::memcpy(static_cast<void*>(&v), result.at, sizeof v);                        \
    return v;                                                                        \
  }

}  // namespace fastpath

#endif
