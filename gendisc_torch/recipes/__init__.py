"""Models together with their features and label names, for raw texts, rows and sentences."""

from gendisc_torch.recipes.predictor import Predictor, load
from gendisc_torch.recipes.recipe import Recipe

__all__ = ["Predictor", "Recipe", "load"]
