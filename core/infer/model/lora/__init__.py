"""LoRA: an adapter is matched to the tensors that a forward takes, and its updates join the graph."""
