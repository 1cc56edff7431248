"""The ``torch.optim.Optimizer`` classes, their order schedules and their warm-up."""
