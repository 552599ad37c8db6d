"""Process groups and tensor-parallel layers."""
