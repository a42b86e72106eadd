// Included inside the class DenseTensor. The wheel lacks Paddle's file of this name, which adds only
// methods; these are the ones that we call.
public:
const std::shared_ptr<Allocation>& Holder() const { return holder_; }
InplaceVersion& InplaceVersionCounter() { return *inplace_version_counter_; }
DenseTensor& ShareInplaceVersionCounterWith(const DenseTensor& other);
