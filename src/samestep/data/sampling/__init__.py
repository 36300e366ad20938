"""Datasets that choose their own order. Each order is arithmetic on a position and the seed.

samplers   what an `index_at` is, the shuffled epochs, and the check of a user's own
views      datasets that are made of others, and how the engine looks through them
arguments  the checks of what the helpers are given
mixtures, lengths, packs, folds    `mix`, `by_length`, `pack` and `fold`
"""
