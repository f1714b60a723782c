"""Glaucoma grading from photographs and OCT: contrastive branches and evidential fusion (ETSCL)."""
