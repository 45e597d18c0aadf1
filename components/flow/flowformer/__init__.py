"""FlowFormer, the paper's flow network."""
