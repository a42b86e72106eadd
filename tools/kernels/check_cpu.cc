// Checks the fill kernels without Paddle. tools/check_kernels.sh runs it under the sanitizers.
#include <stdio.h>

#include "cases.h"
#include "cpu_fill.h"
#include "slots.h"

using namespace dtx::kernels;
using Bytes = std::vector<unsigned char>;

namespace {

constexpr uint64_t kKey = 0x0123456789abcdef;
const char* const kSetNames[] = {"portable", "avx2", "avx512"};
int checks = 0, failures = 0;

void expect(bool holds, const std::string& what) {
  ++checks;
  if (!holds && ++failures <= 30) printf("FAILED: %s\n", what.c_str());
}

// Exactly as large as the box, so that the address sanitizer sees any write beyond it.
Bytes filled(const Request& request, const Region& region, int set = 0, int threads = 1) {
  const Runs runs = region.runs();
  Bytes out(runs.elements() * request.element_size, 0xa5);
  cpu_fill(request, runs, kKey, out.data(), threads, InstructionSet(set));
  return out;
}

// What the GPU's threads would write, one after another.
template <class Real, class Element>
void fill_slots(RunningSum<Real>, Element, const Runs&, Bytes&) {}

template <class Formula, class Element>
void fill_slots(Formula formula, Element, const Runs& runs, Bytes& out) {
  if (!runs.elements()) return;
  const uint64_t per_run = slots_per_run<kSlotSize<Formula>>(runs);
  for (uint64_t slot = 0; slot < per_run * runs.count; ++slot) {
    fill_slot(formula, runs, kKey, per_run, slot, reinterpret_cast<Element*>(out.data()));
  }
}

Bytes filled_by_slots(const Request& request, const Runs& runs) {
  Bytes out(runs.elements() * request.element_size, 0x5a);
  visit(request, [&](auto formula, auto element) { fill_slots(formula, element, runs, out); });
  return out;
}

// The box made one element at a time, from indices that are worked out apart from Runs.
Bytes filled_by_elements(const Request& request, const Region& region) {
  uint64_t count = 1;
  for (int64_t size : region.box_shape) count *= size;
  Bytes out;
  for (uint64_t position = 0; position < count; ++position) {
    Runs element;
    uint64_t rest = position, stride = 1;
    for (size_t dim = region.shape.size(); dim-- > 0; stride *= region.shape[dim]) {
      element.first += (region.corner[dim] + rest % region.box_shape[dim]) * stride;
      rest /= region.box_shape[dim];
    }
    for (unsigned char byte : filled_by_slots(request, element)) out.push_back(byte);
  }
  return out;
}

void philox_gives_the_random123_vectors() {
  const auto gives = [](Words words, Words known) { return !memcmp(&words, &known, sizeof known); };
  expect(gives(philox(0, 0, 0), {{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}}), "Philox of 0");
  expect(gives(philox(~0ull, ~0ull, ~0ull), {{0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd}}),
         "Philox of all ones");
  expect(gives(philox(0x299f31d0a4093822, 0x85a308d3243f6a88, 0x0370734413198a2e),
               {{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}}),
         "Philox of the digits of pi");
}

void every_path_fills_every_box_alike() {
  for (const Case& fill : all_cases()) {
    int number = 0;
    for (const Region& region : all_regions()) {
      const std::string where = fill.name + " in region " + std::to_string(number++) + " by ";
      const Bytes expected = filled_by_elements(fill.request, region);
      expect(filled_by_slots(fill.request, region.runs()) == expected, where + "GPU slots");
      for (int set = 0; set <= int(best_instruction_set()); ++set) {
        expect(filled(fill.request, region, set) == expected, where + kSetNames[set]);
      }
    }
  }
}

void threads_and_paths_agree_on_large_boxes() {
  const Region region{{700, 1031}, {2, 300}, {690, 601}};
  for (const Case& fill : all_cases()) {
    if (fill.request.element_size != 4) continue;
    const Bytes expected = filled(fill.request, region);
    for (int set = 0; set <= int(best_instruction_set()); ++set) {
      expect(filled(fill.request, region, set, 3) == expected,
             fill.name + " on 3 threads by " + kSetNames[set]);
    }
  }
}

template <class Element>
void dropout_slots(const Dropout<Element>& dropout, const Runs& runs, const Bytes& in, Bytes& out) {
  if (!runs.elements()) return;
  const uint64_t per_run = slots_per_run<kDropoutSlotSize<Element>>(runs);
  for (uint64_t slot = 0; slot < per_run * runs.count; ++slot) {
    dropout_slot(dropout, runs, kKey, per_run, slot, reinterpret_cast<const Element*>(in.data()),
                 reinterpret_cast<Element*>(out.data()));
  }
}

void every_path_drops_alike() {
  std::vector<Region> regions = all_regions();
  regions.push_back({{700, 1031}, {2, 300}, {690, 601}});
  for (const DropoutCase& drop : all_dropouts()) {
    int number = 0;
    for (const Region& region : regions) {
      const std::string where = drop.name + " in region " + std::to_string(number++) + " by ";
      const Runs runs = region.runs();
      const Bytes in = noise(runs.elements() * drop.element_size);
      Bytes expected(in.size(), 0x5a);
      visit(drop.request, [&](auto dropout) { dropout_slots(dropout, runs, in, expected); });
      for (int set = 0; set <= int(best_instruction_set()); ++set) {
        Bytes found(in.size(), 0xa5);
        cpu_dropout(drop.request, runs, kKey, in.data(), found.data(), 3, InstructionSet(set));
        expect(found == expected, where + kSetNames[set]);
      }
    }
  }
}

void a_word_is_kept_exactly_when_its_chance_is() {
  for (const double p : {0.0, 1e-9, 0.1, 0.25, 0.5, 0.9, 1 - 1e-9, 1.0}) {
    visit(DropoutRequest{Type::kFloat32, p, 1}, [&](auto dropout) {
      for (const uint32_t step : {-257, -256, -1, 0, 255, 256}) {
        const uint32_t word = (dropout.least << 8) + step;
        expect(dropout.keeps_word(word) == dropout.keeps_chance(unit<float>(&word)),
               "the words around a probability of " + std::to_string(p));
      }
    });
  }
}

void float16_widens_exactly() {
  bool right = isinf(widen(Float16{0x7c00})) && isnan(widen(Float16{0xfc01}));
  for (int bits = 0; bits < 0x7c00; ++bits) {
    const int exponent = bits >> 10, fraction = bits & 1023;
    const float size = ldexpf(float(fraction + (exponent ? 1024 : 0)), larger(exponent, 1) - 25);
    right &= widen(Float16{uint16_t(bits)}) == size;
    right &= widen(Float16{uint16_t(bits | 0x8000)}) == -size;
  }
  expect(right, "widening float16");
}

template <class Real>
void a_running_sum_skips_ahead_exactly() {
  const double starts[] = {0, 0.3, -777.7, 1e-30, 16777000, -0x1p20, 0x1p53 - 1000};
  const double steps[] = {1, -1, 0.1, -0.37, 1.5, 3, 0x1.8p-4, 0x1.001p-9, 1e-9, 12345.678};
  for (double start : starts) {
    for (double step : steps) {
      const RunningSum<Real> range{Real(start), Real(step)};
      Real sum = range.start;
      bool equal = true;
      for (uint64_t index = 0; index < 300000; ++index, sum += range.step) {
        if (index < 50 || index % 997 == 0) equal &= range.at(index) == sum;
      }
      expect(equal, "the sum from " + std::to_string(start) + " by " + std::to_string(step));
    }
  }
}

template <class Half>
void halves_round_to_nearest_even(int infinity) {
  bool right = true;
  for (int bits = 0; bits + 1 < infinity; ++bits) {
    const float low = widen(Half{uint16_t(bits)}), high = widen(Half{uint16_t(bits + 1)});
    const float middle = low + (high - low) / 2;
    right &= narrow<Half>(low).bits == bits && narrow<Half>(-low).bits == (bits | 0x8000);
    right &= narrow<Half>(nextafterf(middle, low)).bits == bits;
    right &= narrow<Half>(nextafterf(middle, high)).bits == bits + 1;
    right &= narrow<Half>(middle).bits == bits + bits % 2;
  }
  right &= narrow<Half>(3.4e38f).bits == infinity && isnan(widen(narrow<Half>(NAN)));
  expect(right, "rounding to a half type");
}

template <class Real>
void normals_are_within_a_few_ulps_of_the_math_library() {
  long double worst = 0;
  for (uint64_t n = 0; n < 100000; ++n) {
    Words words = philox(kKey, n, 0);
    words.at[0] >>= n % 32;  // Reaches into the tails.
    if (n < 2) words = {{uint32_t(0 - n), uint32_t(0 - n), uint32_t(0 - n), uint32_t(0 - n)}};
    const uint32_t* w = words.at;
    const bool single = sizeof(Real) == 4;
    const long double u = single ? float((float(w[0] >> 1) + ((w[1] & 255) + 0.5L) / 256) / 0x1p31L)
                                 : positive_unit(w);
    const long double turn = single ? ((w[1] >> 8) + 0.5L) / 0x1p24L
                                    : (w[2] + ((w[3] >> 11) + 0.5L) / 0x1p21L) / 0x1p32L;
    const long double radius = sqrtl(-2 * logl(u)), angle = 2 * acosl(-1) * turn;
    Real z[2];
    normal_pair(w, z);
    const long double error = hypotl(z[0] - radius * cosl(angle), z[1] - radius * sinl(angle));
    if (!(error <= worst * radius)) worst = error / radius;
  }
  expect(worst < 3 * std::numeric_limits<Real>::epsilon(), "the accuracy of normals");
}

void bad_requests_are_refused() {
  const auto refused = [](const Request& request, const Region& region) {
    try {
      filled(request, region);
    } catch (const std::invalid_argument&) {
      return true;
    }
    return false;
  };
  const Request zeros{Kind::kConstant, Type::kOther, 1, {}};
  const Region small{{4}, {0}, {4}};
  expect(refused(zeros, {{4}, {2}, {3}}), "a box outside its tensor");
  expect(refused(zeros, {{4, 4}, {0}, {4}}), "a box of another rank");
  expect(refused(zeros, {{INT64_MAX, 2}, {0, 0}, {1, 1}}), "a tensor of 2^64 elements");
  expect(refused({Kind::kUniform, Type::kInt32, 4, {}}, small), "a uniform of integers");
  expect(refused({Kind::kUniform, Type::kFloat32, 4, {real(NAN), 0}}, small), "a bound of NaN");
  expect(refused({Kind::kIntegers, Type::kInt64, 8, {3, 3}}, small), "no integers to draw");
  expect(refused({Kind::kIntegers, Type::kInt32, 4, {0, 1ll << 40}}, small), "too large integers");
  expect(refused({Kind::kTruncatedNormal, Type::kFloat32, 4, {}}, small), "a deviation of 0");
}

}  // namespace

int main() {
  philox_gives_the_random123_vectors();
  every_path_fills_every_box_alike();
  threads_and_paths_agree_on_large_boxes();
  every_path_drops_alike();
  a_word_is_kept_exactly_when_its_chance_is();
  float16_widens_exactly();
  a_running_sum_skips_ahead_exactly<float>();
  a_running_sum_skips_ahead_exactly<double>();
  halves_round_to_nearest_even<Float16>(0x7c00);
  halves_round_to_nearest_even<Bfloat16>(0x7f80);
  normals_are_within_a_few_ulps_of_the_math_library<float>();
  normals_are_within_a_few_ulps_of_the_math_library<double>();
  bad_requests_are_refused();
  printf("%d of %d kernel checks passed, on paths up to %s\n", checks - failures, checks,
         kSetNames[int(best_instruction_set())]);
  return failures != 0;
}
