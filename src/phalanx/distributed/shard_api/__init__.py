"""`phalanx.shard`: ZeRO for any module, under a training loop that the user keeps."""
