from .clusters import CLUSTERS as CLUSTERS
from .hazard import HAZARD as HAZARD
from .scores import SCORES as SCORES
