#include "cpu_fill.h"

#include <pthread.h>

#include "batch.h"

namespace dtx::kernels {
namespace {

constexpr uint64_t kMinElementsPerThread = 1 << 17;

// Walks the elements [begin, end) of a box, one stretch of consecutive indices at a time.
class Cursor {
 public:
  Cursor(const Runs& runs, uint64_t begin, uint64_t end)
      : runs_(&runs), left_(end - begin), run_(begin / runs.length), offset_(begin % runs.length) {
    locate();
  }

  bool done() const { return left_ == 0; }
  uint64_t index() const { return start_ + offset_; }
  uint64_t stretch() const { return smaller(runs_->length - offset_, left_); }

  void advance(uint64_t count) {
    left_ -= count;
    offset_ += count;
    if (offset_ < runs_->length) return;
    offset_ = 0;
    ++run_;
    // Narrow shards have a run for every few elements, so most steps must do without a division.
    if (--runs_in_row_) {
      start_ += runs_->strides[0];
    } else {
      locate();
    }
  }

 private:
  void locate() {
    start_ = runs_->start(run_);
    runs_in_row_ = runs_->dims ? runs_->sizes[0] - run_ % runs_->sizes[0] : 1;
  }

  const Runs* runs_;
  uint64_t left_, run_, offset_, start_, runs_in_row_;
};

// The Philox blocks behind the cursor's next elements. Short runs share a batch, so column shards
// use the vector units as fully as row shards.
struct BatchPlan {
  struct Piece {
    int offset, count;  // Which of the batch's values are elements of the box.
  };

  alignas(64) uint64_t blocks[kBatchBlocks];
  Piece pieces[kBatchBlocks];
  int block_count, piece_count, element_count;

  template <int kPer>
  __attribute__((noinline)) void take(Cursor& shared) {
    Cursor cursor = shared;  // A local copy can stay in registers.
    int used = 0, piece = 0, elements = 0, last_end = -1;
    while (!cursor.done() && used < kBatchBlocks) {
      const uint64_t first = cursor.index() / kPer;
      const int skipped = int(cursor.index() % kPer), offset = used * kPer + skipped;
      const int count = int(smaller<uint64_t>(cursor.stretch(), kBatchBlocks * kPer - offset));
      const int needed = (skipped + count + kPer - 1) / kPer;
      for (int n = 0; n < needed; ++n) blocks[used + n] = first + n;
      if (offset == last_end) {
        pieces[piece - 1].count += count;
      } else {
        pieces[piece++] = {offset, count};
      }
      last_end = offset + count;
      used += needed;
      elements += count;
      cursor.advance(count);
    }
    for (int n = used; n % kBlockGroup; ++n) blocks[n] = 0;
    block_count = used;
    piece_count = piece;
    element_count = elements;
    shared = cursor;
  }
};

template <class Element, class Distribution>
void fill_random(const Distribution& distribution, uint64_t key, const CpuPath& path, Cursor cursor,
                 Element* out) {
  using Value = typename Distribution::Value;
  constexpr int kPer = kPerBlock<Distribution>;
  const auto sample = static_cast<const Sampler<Distribution>&>(path).sample;
  BatchPlan plan;
  alignas(64) Value values[kBatchBlocks * kPer];
  alignas(64) Element spare[kBatchBlocks * kPer];
  for (; !cursor.done(); out += plan.element_count) {
    plan.take<kPer>(cursor);
    const bool all_wanted = plan.element_count == plan.block_count * kPer;
    Element* target = all_wanted ? out : spare;
    if constexpr (std::is_same_v<Element, Value>) {
      sample(distribution, key, plan.blocks, plan.block_count, target);
    } else {
      sample(distribution, key, plan.blocks, plan.block_count, values);
      static_cast<const Narrower<Element, Value>&>(path).narrow(values, plan.block_count * kPer,
                                                                target);
    }
    if (all_wanted) continue;
    Element* next = out;
    for (int n = 0; n < plan.piece_count; next += plan.pieces[n++].count) {
      memcpy(next, spare + plan.pieces[n].offset, plan.pieces[n].count * sizeof(Element));
    }
  }
}

template <class Element, class Formula>
void fill_stretch(const Formula formula, uint64_t index, uint64_t count, Element* out) {
  for (uint64_t n = 0; n < count; ++n) out[n] = narrow<Element>(formula.at(index + n));
}

template <class Bits>
void fill_stretch(const Eye<Bits> eye, uint64_t index, uint64_t count, Bits* out) {
  memset(out, 0, count * sizeof(Bits));
  const uint64_t first = (index + eye.stride - 1) / eye.stride * eye.stride;
  for (uint64_t one = first; one < smaller(index + count, eye.end); one += eye.stride) {
    out[one - index] = eye.one;
  }
}

template <class Real>
void fill_stretch(const RunningSum<Real> range, uint64_t index, uint64_t count, Real* out) {
  Real sum = range.at(index);
  for (uint64_t n = 0; n < count; ++n, sum += range.step) out[n] = sum;
}

// A share of the box for one thread, with its types erased so that the threading compiles once.
struct Job {
  void (*fill)(const Job&);
  const void* formula;
  const CpuPath* path;
  const Runs* runs;
  uint64_t key;
  const void* in;
  void* out;
  uint64_t begin, end;
};

template <class Element, class Formula>
void fill_share(const Job& job) {
  const Formula& formula = *static_cast<const Formula*>(job.formula);
  Element* out = static_cast<Element*>(job.out) + job.begin;
  Cursor cursor(*job.runs, job.begin, job.end);
  if constexpr (kIsRandom<Formula>) {
    fill_random(formula, job.key, *job.path, cursor, out);
  } else {
    while (!cursor.done()) {
      const uint64_t count = cursor.stretch();
      fill_stretch(formula, cursor.index(), count, out);
      cursor.advance(count);
      out += count;
    }
  }
}

template <class Element>
void dropout_share(const Dropout<Element> dropout, const Job& job) {
  constexpr uint64_t kChunk = 4096;  // Its chances stay in the nearest cache.
  alignas(64) float chances[kChunk];
  for (uint64_t begin = job.begin; begin < job.end; begin += kChunk) {
    const uint64_t count = smaller(kChunk, job.end - begin);
    fill_random(Uniform<float>{0, 1, 0, 1}, job.key, *job.path,
                Cursor(*job.runs, begin, begin + count), chances);
    const Element* in = static_cast<const Element*>(job.in) + begin;
    Element* out = static_cast<Element*>(job.out) + begin;
    for (uint64_t n = 0; n < count; ++n) {
      out[n] = dropout.apply(in[n], dropout.keeps_chance(chances[n]));
    }
  }
}

// Halves the job until each thread has a share. Where no thread can start, this one does the work.
void run(const Job& job, uint64_t threads) {
  if (threads <= 1) return job.fill(job);
  struct Half {
    Job job;
    uint64_t threads;
  } near{job, threads - threads / 2}, far{job, threads / 2};
  near.job.end = far.job.begin = job.begin + (job.end - job.begin) / threads * near.threads;
  const auto run_half = [](void* half) -> void* {
    run(static_cast<Half*>(half)->job, static_cast<Half*>(half)->threads);
    return nullptr;
  };
  pthread_t thread;
  if (pthread_create(&thread, nullptr, run_half, &far) != 0) return job.fill(job);
  run_half(&near);
  pthread_join(thread, nullptr);
}

void share_out(const Job& job, int threads) {
  if (job.end) run(job, smaller<uint64_t>(larger(threads, 1), job.end / kMinElementsPerThread));
}

const CpuPath& path_within([[maybe_unused]] InstructionSet limit) {
#ifdef DTX_X86_PATHS
  const InstructionSet chosen = smaller(limit, best_instruction_set());
  if (chosen == InstructionSet::kAvx512) return kAvx512Path;
  if (chosen == InstructionSet::kAvx2) return kAvx2Path;
#endif
  return kPortablePath;
}

}  // namespace

InstructionSet best_instruction_set() {
#ifdef DTX_X86_PATHS
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
#ifdef DTX_EMULATE_AVX512
    return InstructionSet::kAvx512;
#endif
    const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return wide ? InstructionSet::kAvx512 : InstructionSet::kAvx2;
  }
#endif
  return InstructionSet::kPortable;
}

void cpu_fill(const Request& request, const Runs& runs, uint64_t key, void* out, int threads,
              InstructionSet limit) {
  visit(request, [&](auto formula, auto element) {
    const auto fill = fill_share<decltype(element), decltype(formula)>;
    share_out({fill, &formula, &path_within(limit), &runs, key, nullptr, out, 0, runs.elements()},
              threads);
  });
}

void cpu_dropout(const DropoutRequest& request, const Runs& runs, uint64_t key, const void* in,
                 void* out, int threads, InstructionSet limit) {
  visit(request, [&](auto dropout) {
    using Formula = decltype(dropout);
    const auto fill = [](const Job& job) {
      dropout_share(*static_cast<const Formula*>(job.formula), job);
    };
    share_out({fill, &dropout, &path_within(limit), &runs, key, in, out, 0, runs.elements()},
              threads);
  });
}

}  // namespace dtx::kernels
