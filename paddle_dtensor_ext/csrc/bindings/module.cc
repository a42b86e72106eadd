#include "bindings/common.h"

PYBIND11_MODULE(dtx_native, module) {
  dtx::BindAutograd(module);
  dtx::BindCpuRanks(module);
  dtx::BindDistTensor(module);
  dtx::BindForks(module);
  dtx::BindGloo(module);
  dtx::BindHandle(module);
  dtx::BindMemory(module);
  dtx::BindSelfCheck(module);
  dtx::BindSteps(module);
}
