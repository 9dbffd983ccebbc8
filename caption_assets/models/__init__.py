"""Model families: weights, preprocessing and prompt layout."""
