"""Checks and copies pages between pools and tensors. `plan.CopyPlan` chooses among the kernels."""
