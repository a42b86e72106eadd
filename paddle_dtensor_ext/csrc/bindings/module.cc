#include "bindings/common.h"

namespace dtx {

using Binder = void(py::module_&);
Binder BindAutograd, BindCpuRanks, BindDevice, BindDeviceKernels, BindDistTensor, BindEntryPoints,
    BindExceptions, BindForks, BindGate, BindGloo, BindHandle, BindMemory, BindPieces,
    BindSplitFactors, BindSteps, BindStructs, BindWatchdog;

}  // namespace dtx

PYBIND11_MODULE(dtx_native, module) {
  using namespace dtx;
  module.attr("checks") = py::dict();
  for (Binder* bind :
       {BindAutograd, BindCpuRanks, BindDevice, BindDeviceKernels, BindDistTensor, BindEntryPoints,
        BindExceptions, BindForks, BindGate, BindGloo, BindHandle, BindMemory, BindPieces,
        BindSplitFactors, BindSteps, BindStructs, BindWatchdog}) {
    bind(module);
  }
}
