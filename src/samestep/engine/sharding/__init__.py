"""`modules_to_shard`: a model whose parameters are divided among the ranks, by FSDP2."""
