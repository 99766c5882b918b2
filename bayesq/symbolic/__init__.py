"""PyTensor graphs: interpretation, compilation, derivatives and hyperparameter transforms."""
