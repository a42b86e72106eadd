// Stands in for a generated header that the wheel lacks. Its types appear in signatures only.
#pragma once

#include <set>  // dist_attr.h counts on getting it from here

namespace phi::distributed::auto_parallel {
class DeviceCapabilityProto;
class DeviceMeshProto;
class DeviceProto;
class LinkCapabilityProto;
class LinkProto;
class ProcessMeshProto;
class TensorDistAttrProto;
}  // namespace phi::distributed::auto_parallel
