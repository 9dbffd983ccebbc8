"""The page of `review`, and its server: a thin adapter over `api.review`."""
