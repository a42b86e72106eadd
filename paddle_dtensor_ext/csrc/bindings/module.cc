#include "bindings/common.h"

namespace dtx {

using Binder = void(py::module_&);
Binder BindAutograd, BindCallNodes, BindCpuRanks, BindCrossingNodes, BindDevice, BindDeviceKernels,
    BindDistTensor, BindEntryPoints, BindExceptions, BindForks, BindGate, BindGloo, BindHandle,
    BindMemory, BindPieces, BindRebinding, BindShortcut, BindSplitFactors, BindSteps, BindStructs,
    BindViews, BindWatchdog;

}  // namespace dtx

PYBIND11_MODULE(dtx_native, module) {
  using namespace dtx;
  module.attr("checks") = py::dict();
  for (Binder* bind :
       {BindAutograd,      BindCallNodes,  BindCpuRanks,     BindCrossingNodes, BindDevice,
        BindDeviceKernels, BindDistTensor, BindEntryPoints,  BindExceptions,    BindForks,
        BindGate,          BindGloo,       BindHandle,       BindMemory,        BindPieces,
        BindRebinding,     BindShortcut,   BindSplitFactors, BindSteps,         BindStructs,
        BindViews,         BindWatchdog}) {
    bind(module);
  }
}
