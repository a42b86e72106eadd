// The op through which a static program runs the package's Python code: see static/steps.py.
//
// `dtx_step` computes Out from X and Saved. After and Token are scalars that only order steps.
#include <utility>

#include "paddle/phi/api/ext/op_meta_info.h"

#include "bindings/common.h"

namespace dtx {
namespace {

py::handle step_runner;  // holds a reference for the life of the process

#if DTX_PADDLE_VERSION >= 30000

DenseTensor& Storage(const paddle::Tensor& tensor) {
  return *static_cast<DenseTensor*>(tensor.impl().get());
}

py::object Aliased(const paddle::Tensor& tensor) {
  return ToPython(std::make_shared<DenseTensor>(Storage(tensor)));
}

void RunStep(paddle::CustomOpKernelContext* context) {
  std::string failure = "this program was built by another process. Build it again in this one.";
  if (step_runner) {
    py::gil_scoped_acquire locked;
    // An executor's thread keeps its Python state, and with it its connection to the store.
    thread_local bool is_kept = false;
    if (!std::exchange(is_kept, true)) locked.inc_ref();
    try {
      py::object result = step_runner(context->AttrAt<int64_t>(0), Aliased(context->InputAt(0)),
                                      Aliased(context->InputAt(2)));
      Storage(*context->MutableOutputAt(0)) = Local(result);
      Storage(*context->MutableOutputAt(1)) = Storage(context->InputAt(1));
      return;
    } catch (const py::error_already_set& error) {
      failure = py::str(error.value());
    }
  }
  PD_THROW(failure);  // Paddle aborts the process on any exception but its own.
}

// Python sets the shape of Out when it builds the op, and the kernel sets it when it runs.
std::vector<Sizes> StepShapes(const Sizes&, const Sizes& after, const Sizes&) {
  return {{1}, after};
}

std::vector<phi::DataType> StepDtypes(const phi::DataType&, const phi::DataType& after,
                                      const phi::DataType&, int64_t, int dtype) {
  return {static_cast<phi::DataType>(dtype), after};
}

void RefuseGradient(paddle::CustomOpKernelContext*) {
  PD_THROW("this backward was not built by paddle.static.gradients or an optimizer. Use those.");
}

#endif

}  // namespace

void BindSteps(py::module_& module) {
  module.def("set_step_runner", [](py::object runner) { step_runner = runner.release(); });
}

}  // namespace dtx

#if DTX_PADDLE_VERSION >= 30000

PD_BUILD_OP(dtx_step)
    .Inputs({"X", "After", "Saved"})
    .Outputs({"Out", "Token"})
    .Attrs({"step: int64_t", "dtype: int"})
    .SetKernelFn(dtx::RunStep)
    .SetInferShapeFn(PD_INFER_SHAPE(dtx::StepShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(dtx::StepDtypes));

// It only tells Paddle which inputs have gradients. Python builds a backward from more steps.
PD_BUILD_GRAD_OP(dtx_step)
    .Inputs({"X", "After", paddle::Grad("Out"), paddle::Grad("Token")})
    .Outputs({paddle::Grad("X"), paddle::Grad("After")})
    .SetKernelFn(dtx::RefuseGradient);

#endif
