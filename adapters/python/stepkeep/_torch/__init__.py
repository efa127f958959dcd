"""torch's modules, optimizers and schedulers as items."""
