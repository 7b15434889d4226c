"""The gated activation between the two projections of an MLP."""
