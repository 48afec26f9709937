"""`lmkiln.Trainer`: the training loop, for any module and dataset."""
