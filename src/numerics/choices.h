// The public lists of choices as enums, each with a table and a dispatch.
//
// Code tells choices apart with `with()` and a template for each, or with a switch that has no default.
// Either way, a choice that is not handled does not compile.
#pragma once

#include <array>

#include "gatequant/gatequant.h"
#include "numerics/portable.h"

namespace gatequant {

template <class Enum>
struct Choice {
  Enum value;
  const char* word;
  const char* c_name;
};

#define GQ_TABLE_ROW(c_name, number, cpp_name, word) Choice<Self>{Self::cpp_name, word, #c_name},
#define GQ_DISPATCH_CASE(c_name, number, cpp_name, word) \
  case Self::cpp_name: return body(constant<Self::cpp_name>);

// with(value, body) calls body(constant<value>), to pick a template's instance at run time.
#define GQ_DEFINE_CHOICES(Enum, LIST)                    \
  enum class Enum : uint8_t { LIST(GQ_CPP_ENUMERATOR) }; \
  constexpr auto choices_of(Enum /*any*/) {              \
    using Self = Enum;                                   \
    return std::array{LIST(GQ_TABLE_ROW)};               \
  }                                                      \
  GQ_EITHER_SIDE template <class Body>                   \
  GQ_HD constexpr auto with(Enum value, Body body) {     \
    using Self = Enum;                                   \
    switch (value) { LIST(GQ_DISPATCH_CASE) }            \
    __builtin_unreachable();                             \
  }

GQ_DEFINE_CHOICES(TensorDtype, GQ_DTYPES)
GQ_DEFINE_CHOICES(Dtype, GQ_VALUE_DTYPES)
GQ_DEFINE_CHOICES(Element, GQ_ELEMENTS)
GQ_DEFINE_CHOICES(Format, GQ_FORMATS)
GQ_DEFINE_CHOICES(DstType, GQ_ASCEND_ELEMENTS)
GQ_DEFINE_CHOICES(AmaxScope, GQ_AMAX_SCOPES)
GQ_DEFINE_CHOICES(Activation, GQ_ACTIVATIONS)
GQ_DEFINE_CHOICES(GateSide, GQ_GATES)
GQ_DEFINE_CHOICES(Axes, GQ_AXES)
GQ_DEFINE_CHOICES(ScaleRule, GQ_SCALE_RULES)
GQ_DEFINE_CHOICES(Rounding, GQ_ROUNDINGS)
GQ_DEFINE_CHOICES(Layout, GQ_LAYOUTS)

template <class Enum>
inline constexpr auto kChoices = choices_of(Enum{});

// Null if no choice has this number.
template <class Enum>
constexpr const Choice<Enum>* find_choice(int64_t number) {
  for (const Choice<Enum>& choice : kChoices<Enum>) {
    if (static_cast<int64_t>(choice.value) == number) return &choice;
  }
  return nullptr;
}

template <class Enum>
constexpr const char* word_for(Enum value) {
  return find_choice<Enum>(static_cast<int64_t>(value))->word;
}

}  // namespace gatequant
