#pragma once

#include "dropout.h"
#include "request.h"

namespace dtx::kernels {

enum class InstructionSet { kPortable, kAvx2, kAvx512 };

// The widest one that this CPU runs.
InstructionSet best_instruction_set();

// Writes the box to `out` in row-major order, on at most `threads` threads and with nothing wider
// than `limit`. Neither affects the bits. Throws std::invalid_argument before writing anything.
void cpu_fill(const Request& request, const Runs& runs, uint64_t key, void* out, int threads,
              InstructionSet limit = InstructionSet::kAvx512);

// Writes the dropout of the box `in` to `out`. The other arguments are as for cpu_fill.
void cpu_dropout(const DropoutRequest& request, const Runs& runs, uint64_t key, const void* in,
                 void* out, int threads, InstructionSet limit = InstructionSet::kAvx512);

}  // namespace dtx::kernels
