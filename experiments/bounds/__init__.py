"""Both papers' bounds on trained models, in MDPs small enough to know the truth."""
