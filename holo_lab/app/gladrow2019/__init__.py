"""The workflow of Gladrow 2019: acquisition, training, evaluation and its report."""
