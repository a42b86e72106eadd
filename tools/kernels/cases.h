// The fills and boxes that the CPU's and the GPU's check programs both run.
#pragma once

#include <string>
#include <vector>

#include "dropout.h"
#include "request.h"

namespace dtx::kernels {

using Sizes = std::vector<int64_t>;

struct Case {
  std::string name;
  Request request;
};

struct Region {
  Sizes shape, corner, box_shape;

  Runs runs() const { return runs_of(shape, corner, box_shape); }
};

inline int64_t real(double x) { return bit_cast<int64_t>(x); }

struct NamedType {
  std::string name;
  Type type;
  int size;
};

const NamedType kTypes[] = {{"float16", Type::kFloat16, 2}, {"bfloat16", Type::kBfloat16, 2},
                            {"float32", Type::kFloat32, 4}, {"float64", Type::kFloat64, 8},
                            {"int32", Type::kInt32, 4},     {"int64", Type::kInt64, 8}};

inline std::vector<Case> all_cases() {
  std::vector<Case> cases;
  for (const auto& type : kTypes) {
    const auto add = [&](const char* name, Kind kind, Sizes parameters) {
      Request request{kind, type.type, type.size, {}};
      for (size_t n = 0; n < parameters.size(); ++n) request.parameters[n] = parameters[n];
      cases.push_back({name + (" " + type.name), request});
    };
    if (type.type == Type::kInt32 || type.type == Type::kInt64) {
      add("integers", Kind::kIntegers, {-7, 1000});
      add("arange", Kind::kArange, {5, -3});
      // A quarter of these draws are rejected.
      if (type.size == 8) add("wide integers", Kind::kIntegers, {INT64_MIN, int64_t{1} << 62});
    } else {
      add("uniform", Kind::kUniform, {real(-0.1), real(0.7)});
      add("normal", Kind::kNormal, {real(0.5), real(3)});
      add("truncated", Kind::kTruncatedNormal, {real(0), real(0.02), real(-0.04), real(0.04)});
      add("one-sided", Kind::kTruncatedNormal, {real(1), real(1), real(1), real(INFINITY)});
      add("far tail", Kind::kTruncatedNormal, {real(0), real(1), real(-9), real(-6)});
      add("arange", Kind::kArange, {real(0.5), real(0.1)});
    }
    if (type.type == Type::kFloat32) {
      add("single linspace", Kind::kSingleLinspace, {real(-3), real(5), real(0.001), 8001});
    }
    add("linspace", Kind::kLinspace, {real(-3), real(5), real(0x1p-60), INT64_MAX});
  }
  for (int size : {1, 2, 4, 8, 16}) {
    const std::string bytes = " of " + std::to_string(size) + " bytes";
    cases.push_back({"constant" + bytes, {Kind::kConstant, Type::kOther, size, {-2, 77}}});
    cases.push_back({"eye" + bytes, {Kind::kEye, Type::kOther, size, {1, 2, 30, 33}}});
  }
  return cases;
}

struct DropoutCase {
  std::string name;
  DropoutRequest request;
  int element_size;
};

inline std::vector<DropoutCase> all_dropouts() {
  std::vector<DropoutCase> cases;
  for (const auto& type : kTypes) {
    if (type.type == Type::kInt32 || type.type == Type::kInt64) continue;
    for (const double p : {0.1, 0.0, 0.75, 1.0}) {
      cases.push_back({"dropout " + type.name, {type.type, p, p < 1 ? 1 / (1 - p) : 1}, type.size});
    }
  }
  return cases;
}

// Input for a dropout. Any bit pattern occurs, so NaNs, subnormals and overflows do too.
inline std::vector<unsigned char> noise(size_t size) {
  std::vector<unsigned char> bytes(size);
  uint64_t state = 1;
  for (unsigned char& byte : bytes) byte = (state = state * 0x5851f42d4c957f2d + 1) >> 56;
  return bytes;
}

inline std::vector<Region> all_regions() {
  constexpr int64_t kHuge = int64_t{1} << 31;
  return {
      {{}, {}, {}},
      {{5, 0}, {1, 0}, {2, 0}},
      {{9, 4}, {9, 0}, {0, 4}},
      {{5000}, {0}, {4096}},
      {{5000}, {3}, {2501}},
      {{700, 33}, {1, 7}, {600, 1}},
      {{90, 33}, {0, 11}, {90, 22}},
      {{90, 64}, {2, 16}, {80, 16}},
      {{3, 2100}, {0, 1}, {3, 2098}},
      {{4, 5, 6, 7}, {1, 0, 2, 0}, {3, 5, 3, 7}},
      {{3, 3, 3, 3, 3, 3, 3, 3, 3}, {1, 0, 1, 0, 1, 0, 1, 0, 1}, {2, 2, 2, 2, 1, 2, 2, 3, 2}},
      {{16 * kHuge}, {2 * kHuge - 301}, {700}},  // Across element 2^32,
      {{16 * kHuge}, {8 * kHuge - 301}, {700}},  // and across block 2^32.
      {{kHuge, kHuge + 1}, {kHuge - 9, kHuge - 60}, {9, 61}},
  };
}

}  // namespace dtx::kernels
