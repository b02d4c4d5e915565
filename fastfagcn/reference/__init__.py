"""Each op in plain differentiable torch: the oracle of the tests, and the fallback."""
