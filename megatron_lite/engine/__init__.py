"""DeepSpeed. Its private attributes are touched nowhere else."""
