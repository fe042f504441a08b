// GATEQUANT_ISA. It is read once, so each setting gets a new process.
#include <gtest/gtest.h>

#include <cstdio>
#include <cstdlib>
#include <string>

#include "api/api_call.h"

namespace gatequant::test {
namespace {

// Prints the instruction set in use, or the error, and exits with a call's status.
void try_setting(const char* setting) {
  setenv("GATEQUANT_ISA", setting, 1);
  const char* isa = gq_cpu_isa();
  std::fprintf(stderr, "<%s>", isa != nullptr ? isa : gq_last_error());
  Sample call(Op::kDualAxis);
  const Snapshot before = call.memory();
  const gq_status status = call.run();
  std::_Exit((call.memory() != before) == (status == GQ_OK) ? status : 99);
}

void expect_setting(const char* setting, gq_status status, const std::string& words) {
  testing::GTEST_FLAG(death_test_style) = "threadsafe";
  EXPECT_EXIT(try_setting(setting), testing::ExitedWithCode(status), '<' + words) << setting;
}

TEST(IsaSetting, CapsTheInstructionSet) {
#ifdef __x86_64__
  const std::string avx2 = __builtin_cpu_supports("avx2") ? "avx2" : "reference";
  const std::string best = __builtin_cpu_supports("avx512bw") ? "avx512" : avx2;
  const std::string neon = "reference";
#else
  const std::string neon = "neon";
  const std::string& avx2 = neon;
  const std::string& best = neon;
#endif
  expect_setting("reference", GQ_OK, "reference");
  expect_setting("neon", GQ_OK, neon);
  expect_setting("avx2", GQ_OK, avx2);
  expect_setting("avx512", GQ_OK, best);
  expect_setting("", GQ_OK, best);
}

TEST(IsaSetting, RefusesOtherWords) { expect_setting("sse9", GQ_BAD_VALUE, "GATEQUANT_ISA is \"sse9\""); }

}  // namespace
}  // namespace gatequant::test
