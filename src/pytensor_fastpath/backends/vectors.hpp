// The primitives of vectors.py, over the vector types of GCC and Clang.
#ifndef FASTPATH_VECTORS_HPP
#define FASTPATH_VECTORS_HPP

#define FASTPATH_INLINE static inline __attribute__((always_inline))

// One register each. twin_vectors.hpp decides whether kernels see these, or pairs of them.
namespace fastpath::single {

#if defined(__AVX512F__)
constexpr int VECTOR_BYTES = 64;
#elif defined(__AVX2__)
constexpr int VECTOR_BYTES = 32;
#else
constexpr int VECTOR_BYTES = 16;
#endif

template <class E, int Bytes = VECTOR_BYTES>
struct Raw {
  typedef E type __attribute__((vector_size(Bytes)));
  typedef E loose __attribute__((vector_size(Bytes), aligned(sizeof(E))));
};

template <class E>
struct Vector {
  static constexpr int lanes = VECTOR_BYTES / sizeof(E);
  static constexpr int mantissa = sizeof(E) == 8 ? 52 : 23;
  using Word = std::conditional_t<sizeof(E) == 8, npy_uint64, npy_uint32>;
  using Floats = typename Raw<E>::type;
  using Bits = typename Raw<Word>::type;
  Floats raw;

  Vector(Floats floats) : raw(floats) {}
  template <class Number, class = std::enable_if_t<std::is_arithmetic_v<Number>>>
  Vector(Number number) : raw(E(number) - Floats{}) {}

  struct Mask {
    using Owner = Vector;
    decltype(Floats{} < Floats{}) raw;
    friend Mask operator&(Mask a, Mask b) { return {a.raw & b.raw}; }
    friend Mask operator|(Mask a, Mask b) { return {a.raw | b.raw}; }
    friend Mask operator^(Mask a, Mask b) { return {a.raw ^ b.raw}; }
    friend Mask operator~(Mask a) { return {~a.raw}; }
  };

  friend Vector operator+(Vector a, Vector b) { return a.raw + b.raw; }
  friend Vector operator-(Vector a, Vector b) { return a.raw - b.raw; }
  friend Vector operator*(Vector a, Vector b) { return a.raw * b.raw; }
  friend Vector operator/(Vector a, Vector b) { return a.raw / b.raw; }
  friend Vector operator-(Vector a) { return -a.raw; }
  friend Mask operator<(Vector a, Vector b) { return {a.raw < b.raw}; }
  friend Mask operator<=(Vector a, Vector b) { return {a.raw <= b.raw}; }
  friend Mask operator>(Vector a, Vector b) { return {a.raw > b.raw}; }
  friend Mask operator>=(Vector a, Vector b) { return {a.raw >= b.raw}; }
  friend Mask operator==(Vector a, Vector b) { return {a.raw == b.raw}; }
  friend Mask operator!=(Vector a, Vector b) { return {a.raw != b.raw}; }
  using Same = Vector;  // as a parameter's type, it lets a plain number convert
};

template <class E>
FASTPATH_INLINE npy_intp lane_count(Arena&, const Array<E, 1, true>&) {
  return Vector<E>::lanes;
}
template <class E>
FASTPATH_INLINE Vector<E> load(Arena&, const Array<E, 1, true>& array, npy_intp offset) {
  return typename Vector<E>::Floats(*reinterpret_cast<typename Raw<E>::loose*>(array.data + offset));
}
template <class E>
FASTPATH_INLINE void store(Arena&, const Array<E, 1, true>& array, npy_intp offset, Vector<E> v) {
  *reinterpret_cast<typename Raw<E>::loose*>(array.data + offset) = v.raw;
}
template <class E>
FASTPATH_INLINE Vector<E> spread(Arena&, const Array<E, 1, true>& array, npy_intp offset) {
  return array.data[offset];
}
template <class E>
FASTPATH_INLINE Vector<E> splat(Arena&, E number) {
  return number;
}

template <class Mask>
FASTPATH_INLINE auto select(Arena&, Mask mask, typename Mask::Owner a, typename Mask::Owner b) {
  return typename Mask::Owner(mask.raw ? a.raw : b.raw);
}

// On x86, compilers would split these lane loops into half-width instructions.
template <class E>
FASTPATH_INLINE Vector<E> fused(Arena&, Vector<E> a, typename Vector<E>::Same b,
                                typename Vector<E>::Same c) {
#if defined(__AVX2__) && defined(__FMA__)
  auto sum = c.raw;
  if constexpr (sizeof(E) == 8) asm("vfmadd231pd %2, %1, %0" : "+v"(sum) : "v"(a.raw), "v"(b.raw));
  else asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a.raw), "v"(b.raw));
  return sum;
#elif defined(__ARM_FEATURE_FMA)
  for (int l = 0; l < a.lanes; l++) c.raw[l] = std::fma(a.raw[l], b.raw[l], c.raw[l]);
  return c;
#else
  return a * b + c;
#endif
}
template <class E>
FASTPATH_INLINE Vector<E> root(Arena&, Vector<E> v) {
  auto result = v.raw;
#if defined(__AVX2__)
  if constexpr (sizeof(E) == 8) asm("vsqrtpd %1, %0" : "=v"(result) : "v"(v.raw));
  else asm("vsqrtps %1, %0" : "=v"(result) : "v"(v.raw));
#else
  for (int l = 0; l < v.lanes; l++) result[l] = std::sqrt(v.raw[l]);
#endif
  return result;
}

template <class E, class V = Vector<E>>
FASTPATH_INLINE V magnitude(Arena&, Vector<E> v) {
  return typename V::Floats(typename V::Bits(v.raw) & (typename V::Word(-1) >> 1));
}
template <class E, class V = Vector<E>>
FASTPATH_INLINE V to_single(Arena&, Vector<E> v) {
  using Singles = typename Raw<float, 4 * V::lanes>::type;
  return __builtin_convertvector(__builtin_convertvector(v.raw, Singles), typename V::Floats);
}
template <class E, class V = Vector<E>>
FASTPATH_INLINE V shift_to_exponent(Arena&, Vector<E> v) {
  return typename V::Floats(typename V::Bits(v.raw) << V::mantissa);
}
template <class E, class V = Vector<E>>
FASTPATH_INLINE V shift_from_exponent(Arena&, Vector<E> v) {
  const auto base = typename V::Bits(V(typename V::Word(1) << V::mantissa).raw);
  return typename V::Floats((typename V::Bits(v.raw) >> V::mantissa) | base);
}

FASTPATH_INLINE Vector<double>::Mask nonzero_bytes(Arena&, npy_uint64 word) {
  Vector<double>::Bits bytes;
  for (int l = 0; l < Vector<double>::lanes; l++) bytes[l] = npy_uint64(0xff) << 8 * l;
  return {(bytes & word) != 0};
}

template <class E, class Whole>
FASTPATH_INLINE E add_halves(Whole whole) {
  if constexpr (sizeof(Whole) == 2 * sizeof(E)) {
    return whole[0] + whole[1];
  } else {
    union {
      Whole both;
      typename Raw<E, sizeof(Whole) / 2>::type half[2];
    } parts{whole};
    return add_halves<E>(parts.half[0] + parts.half[1]);
  }
}
template <class E>
FASTPATH_INLINE E lane_sum(Arena&, Vector<E> v) {
  return add_halves<E>(v.raw);
}
template <class Mask>
FASTPATH_INLINE bool any_lane(Arena&, Mask mask) {
#if defined(__AVX512DQ__)
  return __builtin_ia32_cvtd2mask512(Raw<int, 64>::type(mask.raw)) != 0;
#elif defined(__AVX2__) && !defined(__AVX512F__)
  return __builtin_ia32_movmskps256(Raw<float, 32>::type(mask.raw)) != 0;
#else
  return add_halves<std::decay_t<decltype(mask.raw[0])>>(mask.raw) != 0;
#endif
}

}  // namespace fastpath::single

#endif
