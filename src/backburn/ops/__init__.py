"""The row-wise operators: activations, dropout, norms, softmax and transpose."""
