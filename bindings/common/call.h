// One call from a host: its arguments as the C interface wants them, and its outputs.
#pragma once

#include <initializer_list>
#include <optional>
#include <vector>

#include "common/host.h"
#include "common/names.h"

namespace gatequant::bindings {

enum class Kind : uint8_t { kArray, kFlag, kInteger, kSize, kReal, kText };

struct Parameter {
  Kind kind;
  const char* name;
  std::string_view preset = {};  // the default, as Python source

  constexpr bool takes_none() const { return preset == "None"; }
};

// How an array becomes a tensor. One that does not lie so in memory is copied.
enum class Form : uint8_t {
  kDense,
  kFlat,        // all dimensions as one
  kRows,        // with any row stride
  kFoldedRows,  // the same, with leading dimensions as rows
  kColumns,     // with any column stride
};

class Call {
 public:
  Call(Host& host, std::span<const Parameter> parameters, std::span<const Value> arguments,
       std::optional<std::span<const Array>> out)
      : host_(host), parameters_(parameters), arguments_(arguments), out_(out) {}

  // Each of these takes the next argument.
  template <class T>
  T next() {
    return std::get<T>(arguments_[taken_++]);
  }
  template <class T>
  T next_or(T if_none) {
    const T* value = std::get_if<T>(&arguments_[taken_++]);
    return value != nullptr ? *value : if_none;
  }
  template <size_t kCount>
  int32_t next_word(const Names<kCount>& names, gq_status refusal = GQ_BAD_VALUE) {
    const char* argument = parameters_[taken_].name;
    return look_up(argument, next<std::string_view>(), names, refusal);
  }
  // Null for None.
  const gq_tensor* next_tensor(Form form, gq_dtype bytes_as = kUint8) {
    const Array* array = std::get_if<Array>(&arguments_[taken_++]);
    if (array == nullptr) return nullptr;
    if (form == Form::kFlat || form == Form::kFoldedRows) match_leading_dimensions(*array, form);
    return input(*array, form, bytes_as);
  }

  // A uint8 array counts as having the dtype `bytes_as`.
  const gq_tensor* input(const Array& array, Form form, gq_dtype bytes_as);

  // Gives the described tensors memory: the caller's `out`, or else new. Returns the context to run in.
  const gq_context* provide(std::initializer_list<gq_tensor*> described);

  // Throws a CallError for any status but GQ_OK.
  void check(gq_status status);

 private:
  // Folding would hide a swap of batch and sequence between two arguments.
  void match_leading_dimensions(const Array& array, Form form);
  void use_given(std::span<gq_tensor* const> outputs, std::span<const Array> given);

  Host& host_;
  std::span<const Parameter> parameters_;
  std::span<const Value> arguments_;
  std::optional<std::span<const Array>> out_;
  size_t taken_ = 0;
  BoundedList<gq_tensor, 4> inputs_;
  BoundedList<std::pair<gq_dtype, std::string>, 4 + kMaxOutputs> foreign_dtypes_;
  gq_context context_{};
  // Of the first argument that has several, without those of size 1.
  std::vector<int64_t> leading_;
  const char* leading_owner_ = nullptr;
};

}  // namespace gatequant::bindings
