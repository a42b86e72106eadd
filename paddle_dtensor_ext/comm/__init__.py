"""Communication between ranks: small values through the store, tensor data over gloo or NCCL."""
