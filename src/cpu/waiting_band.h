// A band's column side can be encoded only at its end. Its rows then wait here, and are encoded a few at a
// time as the next band takes their place, so that reading and writing go on at an even pace.
#pragma once

#include "cpu/kernels.h"

namespace gatequant::cpu {

class WaitingBand {
 public:
  bool empty() const { return loop_ == nullptr || job_.rows == 0; }

  // The last band must be drained.
  void hold(EncodeLoop loop, const EncodeJob& job) {
    loop_ = loop;
    job_ = job;
    values_freed_ = 0;
  }

  // Encodes enough rows to free the band buffer's first `values`.
  void drain(int64_t values = INT64_MAX, const Prefetch& prefetch = {}) {
    if (empty()) return;
    EncodeJob part = job_;
    part.prefetch = prefetch;
    for (part.rows = 0; part.rows < job_.rows && values_freed_ < values; ++part.rows)
      values_freed_ += part.width;
    if (part.rows == 0) return;
    loop_(part);
    job_.rows -= part.rows;
    if (empty()) return;
    job_.fields += part.rows * part.width * kFieldBytes;
    if (job_.subnormal_keys != nullptr) job_.subnormal_keys += part.rows * part.width;
    job_.out.data = part.out.line(part.rows);
  }

 private:
  EncodeJob job_{};
  EncodeLoop loop_ = nullptr;
  int64_t values_freed_ = 0;
};

}  // namespace gatequant::cpu
