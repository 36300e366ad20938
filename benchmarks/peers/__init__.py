"""Other ways to train a task. Each module has `train(work, folder)`."""
